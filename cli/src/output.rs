//! What the subcommands share on the terminal: results, progress and filters.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::time::Duration;
use wildmatch::WildMatch;

/// Where a subcommand's result goes: standard output, which then takes nothing else.
pub struct Printer {
    stdout: File,
    as_json: bool,
}

impl Printer {
    /// From now on, what an adapter or a child process prints goes to standard error.
    pub fn new(as_json: bool) -> io::Result<Self> {
        let stdout = io::stdout().as_fd().try_clone_to_owned()?.into();
        // SAFETY: standard output stays open, and only leads elsewhere.
        match unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(Self { stdout, as_json }),
        }
    }

    /// A reader that has seen enough, such as `head`, is no failure.
    pub fn print(mut self, json: &impl serde::Serialize, text: impl FnOnce() -> String) -> io::Result<()> {
        let text = if self.as_json { serde_json::to_string_pretty(json)? + "\n" } else { text() };
        match self.stdout.write_all(text.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome,
        }
    }
}

/// A bar on standard error, if that is a terminal.
pub fn progress(steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{elapsed:>3} {bar:24} {pos}/{len} {prefix} {wide_msg}");
    let bar = ProgressBar::new(steps as u64).with_style(style.expect("the template is valid"));
    bar.enable_steady_tick(Duration::from_millis(250));
    bar.with_finish(ProgressFinish::AndClear)
}

/// Patterns as `opdock_debug_set` takes them: separated by commas, with `-` to exclude, and the last match wins.
#[derive(Clone)]
pub struct Patterns(Vec<(WildMatch, bool)>);

impl From<&str> for Patterns {
    fn from(text: &str) -> Self {
        let rule = |it: &str| (WildMatch::new(it.strip_prefix('-').unwrap_or(it)), !it.starts_with('-'));
        Self(text.split(',').map(str::trim).map(rule).collect())
    }
}

impl Patterns {
    /// A pattern matches a name, or all the names under it. A list that starts by excluding starts from everything.
    pub fn matches(&self, name: &str) -> bool {
        let last = self.0.iter().rev().find(|(pattern, _)| covers(pattern, name));
        last.map_or(!self.0[0].1, |(_, includes)| *includes)
    }

    /// A pattern that matches none of `names`, and so is probably misspelt.
    pub fn unused<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<String> {
        let unused = self.0.iter().find(|(pattern, _)| !names.clone().any(|name| covers(pattern, name)));
        unused.map(|(pattern, _)| pattern.to_string())
    }
}

fn covers(pattern: &WildMatch, name: &str) -> bool {
    name.match_indices('/').map(|(end, _)| &name[..end]).chain([name]).any(|part| pattern.matches(part))
}
