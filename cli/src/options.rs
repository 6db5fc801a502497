//! The options that several subcommands share.

use opdock::pattern::{self, Pattern};
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::time::Duration;

/// The longest time that any option takes.
pub const MAX_SECONDS: f64 = 1e6;

/// What `check` and `bench` run, and on which device.
#[derive(clap::Args)]
pub struct Selection {
    /// A device such as `sim` or `cuda:1`, or the path of an adapter, which means its first device
    #[arg(value_name = "DEVICE_OR_ADAPTER_PATH", required_unless_present = "list")]
    target: Option<OsString>,

    /// Run only the cases that match. Patterns are separated by commas and may hold * and ?, and a leading - excludes
    #[arg(long = "case", value_name = "PATTERNS", allow_hyphen_values = true)]
    patterns: Vec<String>,

    /// Print the names of the cases, and run nothing
    #[arg(long)]
    list: bool,
}

impl Selection {
    /// `None` if the cases are only to be listed.
    pub fn target(&self) -> Option<&OsStr> {
        if self.list { None } else { self.target.as_deref() }
    }

    pub fn has_patterns(&self) -> bool {
        !self.patterns.is_empty()
    }

    /// Gives the names that `--case` chooses. A choice of nothing is refused, since it would pass.
    pub fn choose<'a>(&self, names: &[&'a str]) -> Result<Vec<&'a str>, String> {
        if self.patterns.is_empty() {
            return Ok(names.to_vec());
        }
        let patterns = CasePatterns::parse("--case", &self.patterns, names)?;
        let chosen = Vec::from_iter(names.iter().copied().filter(|name| patterns.matches(name)));
        if chosen.is_empty() { Err("--case excludes every case".into()) } else { Ok(chosen) }
    }
}

/// The patterns of one option, from every time that it was given.
pub struct CasePatterns(Vec<Pattern>);

impl CasePatterns {
    /// Refuses a pattern that covers none of `names`, since it is probably misspelt.
    pub fn parse(option: &str, lists: &[String], names: &[&str]) -> Result<Self, String> {
        let unmatched = |pattern: &dyn Display| format!("no case matches {option} '{pattern}'; --list names them");
        let mut patterns = Vec::new();
        for list in lists {
            let parsed = pattern::parse_list(list);
            if parsed.is_empty() {
                return Err(unmatched(list));
            }
            patterns.extend(parsed);
        }
        match patterns.iter().find(|pattern| !names.iter().any(|name| pattern.covers(name))) {
            Some(pattern) => Err(unmatched(pattern)),
            None => Ok(Self(patterns)),
        }
    }

    /// The last pattern that covers the name decides. A list that starts by excluding starts from everything.
    pub fn matches(&self, name: &str) -> bool {
        let starts_by_excluding = self.0.first().is_some_and(|pattern| pattern.excludes);
        pattern::includes(&self.0, name).unwrap_or(starts_by_excluding)
    }
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().filter(|seconds| (0.0..=MAX_SECONDS).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| format!("expected 0 to {MAX_SECONDS} seconds"))
}

pub fn seconds_above_zero(text: &str) -> Result<Duration, String> {
    let time = seconds(text).ok().filter(|time| !time.is_zero());
    time.ok_or_else(|| format!("expected more than 0 and at most {MAX_SECONDS} seconds"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use fastrand::Rng;

    fn text(random: &mut Rng, pieces: &[&str], most: usize) -> String {
        (0..random.usize(..=most)).map(|_| pieces[random.usize(..pieces.len())]).collect()
    }

    /// Whether the pattern takes all of `name`, or all up to a `/`.
    fn takes(pattern: &[char], name: &[char]) -> bool {
        match (pattern, name) {
            ([], _) => matches!(name, [] | ['/', ..]),
            (['*', rest @ ..], _) => (0..=name.len()).any(|skipped| takes(rest, &name[skipped..])),
            ([first, rest @ ..], [letter, name @ ..]) => (*first == '?' || first == letter) && takes(rest, name),
            (_, []) => false,
        }
    }

    #[test]
    fn random_patterns_choose_what_the_manual_says() {
        let mut random = Rng::with_seed(1);
        let mut chosen = 0;
        for _ in 0..20_000 {
            let list = text(&mut random, &["a", "é", "/", "*", "?", ",", "-", ",-", "["], 7);
            let name = text(&mut random, &["a", "é", "/", "["], 5);
            let items = list.split(',').filter(|item| !item.is_empty());
            let expected = items.fold(list.trim_start_matches(',').starts_with('-'), |so_far, pattern| {
                let glob = Vec::from_iter(pattern.strip_prefix('-').unwrap_or(pattern).chars());
                if takes(&glob, &Vec::from_iter(name.chars())) { !pattern.starts_with('-') } else { so_far }
            });
            assert_eq!(CasePatterns(pattern::parse_list(&list)).matches(&name), expected, "{list} on {name}");
            chosen += usize::from(expected);
        }
        assert!((2_000..18_000).contains(&chosen), "{chosen}");
    }

    #[test]
    fn a_list_is_read_as_people_save_it_but_an_empty_one_is_refused() {
        let names = ["copy/whole", "copy/to_host", "barrier/late_rank"];
        let parse = |list: &str| CasePatterns::parse("--case", &[list.into()], &names);
        for list in ["copy,-*/to_host", " copy , -*/to_host,\r\n", "'copy,-*/to_host'"] {
            assert_eq!(names.map(|name| parse(list).unwrap().matches(name)), [true, false, false], "{list:?}");
        }
        for list in ["", ",", " \r", "copy,-cpy"] {
            assert!(parse(list).is_err(), "{list:?}");
        }
    }

    #[test]
    fn random_times_are_refused_or_in_range() {
        let mut random = Rng::with_seed(1);
        let pieces = ["0", "1", "99", ".", "-", "+", "e", "inf", "nan", "s"];
        let times = Vec::from_iter((0..20_000).filter_map(|_| seconds_above_zero(&text(&mut random, &pieces, 5)).ok()));
        assert!(times.len() > 100 && times.iter().all(|time| !time.is_zero() && time.as_secs_f64() <= MAX_SECONDS));
        assert_eq!((seconds("0"), seconds("0.25")), (Ok(Duration::ZERO), Ok(Duration::from_millis(250))));
    }
}
