//! The options that several subcommands share.

use std::time::Duration;
use wildmatch::WildMatch;

/// The longest time that any option takes.
pub const MAX_SECONDS: f64 = 1e6;

/// What `check` and `bench` run, and on which device.
#[derive(clap::Args)]
pub struct Selection {
    /// A device such as `sim` or `cuda:1`, or the path of an adapter, which means its first device
    #[arg(value_name = "DEVICE_OR_ADAPTER_PATH", required_unless_present = "list")]
    target: Option<String>,

    /// Run only the cases that match. Patterns are separated by commas and may hold * and ?, and a leading - excludes
    #[arg(long = "case", value_name = "PATTERNS", value_delimiter = ',', allow_hyphen_values = true)]
    patterns: Vec<Pattern>,

    /// Print the names of the cases, and run nothing
    #[arg(long)]
    list: bool,
}

impl Selection {
    /// `None` if the cases are only to be listed.
    pub fn target(&self) -> Option<&str> {
        self.target.as_deref().filter(|_| !self.list)
    }

    /// A choice of nothing is refused, since it would pass.
    pub fn choose<T>(&self, mut cases: Vec<T>, name: fn(&T) -> &str) -> Result<Vec<T>, String> {
        refuse_unused("--case", &self.patterns, &Vec::from_iter(cases.iter().map(name)))?;
        cases.retain(|case| self.patterns.is_empty() || matches(&self.patterns, name(case)));
        if cases.is_empty() { Err("--case excludes every case".into()) } else { Ok(cases) }
    }
}

#[derive(Clone)]
pub struct Pattern {
    glob: WildMatch,
    excludes: bool,
}

impl From<&str> for Pattern {
    fn from(text: &str) -> Self {
        let text = text.trim();
        Self { glob: WildMatch::new(text.strip_prefix('-').unwrap_or(text)), excludes: text.starts_with('-') }
    }
}

impl Pattern {
    /// It matches a name, or all the names under it.
    fn covers(&self, name: &str) -> bool {
        name.match_indices('/').map(|(end, _)| &name[..end]).chain([name]).any(|part| self.glob.matches(part))
    }
}

/// The last pattern that covers the name decides. A list that starts by excluding starts from everything.
pub fn matches(patterns: &[Pattern], name: &str) -> bool {
    match patterns.iter().rfind(|pattern| pattern.covers(name)) {
        Some(pattern) => !pattern.excludes,
        None => patterns.first().is_some_and(|pattern| pattern.excludes),
    }
}

/// A pattern that covers no name is probably misspelt.
pub fn refuse_unused(option: &str, patterns: &[Pattern], names: &[&str]) -> Result<(), String> {
    match patterns.iter().find(|pattern| !names.iter().any(|name| pattern.covers(name))) {
        Some(Pattern { glob, .. }) => Err(format!("no case matches {option} '{glob}'; --list names them")),
        None => Ok(()),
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
        let (mut random, mut chosen) = (Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let list = text(&mut random, &["a", "é", "/", "*", "?", ",", "-", ",-", "["], 7);
            let name = text(&mut random, &["a", "é", "/", "["], 5);
            let expected = list.split(',').fold(list.starts_with('-'), |so_far, pattern| {
                let glob = Vec::from_iter(pattern.strip_prefix('-').unwrap_or(pattern).chars());
                if takes(&glob, &Vec::from_iter(name.chars())) { !pattern.starts_with('-') } else { so_far }
            });
            let patterns = Vec::from_iter(list.split(',').map(Pattern::from));
            assert_eq!(matches(&patterns, &name), expected, "{list} on {name}");
            chosen += usize::from(expected);
        }
        assert!((2_000..18_000).contains(&chosen), "{chosen}");
    }

    #[test]
    fn random_times_are_refused_or_in_range() {
        let (mut random, pieces) = (Rng::with_seed(1), ["0", "1", "99", ".", "-", "+", "e", "inf", "nan", "s"]);
        let times = Vec::from_iter((0..20_000).filter_map(|_| seconds_above_zero(&text(&mut random, &pieces, 5)).ok()));
        assert!(times.len() > 100 && times.iter().all(|time| !time.is_zero() && time.as_secs_f64() <= MAX_SECONDS));
        assert_eq!((seconds("0"), seconds("0.25")), (Ok(Duration::ZERO), Ok(Duration::from_millis(250))));
    }
}
