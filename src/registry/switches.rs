//! Which operators each debug switch applies to. Matching happens when a switch or an operator changes, never in a
//! call.

use crate::ffi::abi::*;
use crate::runtime::environment::on_or_off;
use crate::runtime::pattern::{self, Pattern};
use opdock_sdk::{Error, Result};
use std::collections::BTreeSet;
use std::ffi::CStr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(i32)]
pub enum Switch {
    ForceFallback = OPDOCK_DEBUG_FORCE_FALLBACK,
    ForbidFallback = OPDOCK_DEBUG_FORBID_FALLBACK,
    Compare = OPDOCK_DEBUG_COMPARE,
    Trace = OPDOCK_DEBUG_TRACE,
    Capture = OPDOCK_DEBUG_CAPTURE,
}

impl Switch {
    pub const ALL: [Self; 5] = [Self::ForceFallback, Self::ForbidFallback, Self::Compare, Self::Trace, Self::Capture];

    pub fn variable(self) -> &'static CStr {
        match self {
            Self::ForceFallback => c"OPDOCK_FORCE_FALLBACK",
            Self::ForbidFallback => c"OPDOCK_FORBID_FALLBACK",
            Self::Compare => c"OPDOCK_COMPARE",
            Self::Trace => c"OPDOCK_TRACE",
            Self::Capture => c"OPDOCK_CAPTURE",
        }
    }

    const fn bit(self) -> u32 {
        1 << self as u32
    }

    const fn index(self) -> usize {
        self as usize - 1
    }
}

impl TryFrom<i32> for Switch {
    type Error = Error;

    fn try_from(raw: i32) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|&switch| switch as i32 == raw);
        known.ok_or_else(|| Error::invalid(format!("unknown debug switch {raw}")))
    }
}

impl std::fmt::Display for Switch {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(&self.variable().to_string_lossy())
    }
}

/// The switches that are on for one operator.
#[derive(Default)]
pub struct SwitchSet(AtomicU32);

impl SwitchSet {
    #[inline]
    pub fn has(&self, switch: Switch) -> bool {
        self.0.load(Relaxed) & switch.bit() != 0
    }

    /// Whether no switch keeps the device's kernel from simply being called.
    #[inline]
    pub fn allows_direct_call(&self) -> bool {
        self.0.load(Relaxed) & !Switch::ForbidFallback.bit() == 0
    }

    #[inline]
    pub fn is_observed(&self) -> bool {
        self.0.load(Relaxed) & (Switch::Compare.bit() | Switch::Trace.bit() | Switch::Capture.bit()) != 0
    }
}

/// Every switch's patterns. A pattern that matches nothing reads as a pass, so this also remembers which have matched.
pub struct Rules {
    patterns: [Vec<Pattern>; Switch::ALL.len()],
    /// The patterns that have matched a name, or been reported for matching none.
    settled: BTreeSet<String>,
}

impl Rules {
    pub const fn new() -> Self {
        Self { patterns: [const { Vec::new() }; _], settled: BTreeSet::new() }
    }

    /// Replaces the patterns of a switch. A word for on stands for `*`, and one for off for no pattern.
    pub fn set(&mut self, switch: Switch, text: &str) {
        self.patterns[switch.index()] = match on_or_off(text) {
            Some(true) => vec!["*".into()],
            Some(false) => Vec::new(),
            None => pattern::parse_list(text),
        };
    }

    pub fn patterns(&self, switch: Switch) -> &[Pattern] {
        &self.patterns[switch.index()]
    }

    /// Whether the switch is on for the operator `name`.
    pub fn is_on(&mut self, switch: Switch, name: &str) -> bool {
        let patterns = &self.patterns[switch.index()];
        self.settled.extend(patterns.iter().filter(|pattern| pattern.covers(name)).map(Pattern::to_string));
        pattern::includes(patterns, name) == Some(true)
    }

    /// Gives the operator `name` the switches that are on for it.
    pub fn apply(&mut self, name: &str, switches: &SwitchSet) {
        let on = Switch::ALL.into_iter().filter(|&switch| self.is_on(switch, name));
        switches.0.store(on.map(Switch::bit).sum(), Relaxed);
    }

    /// The patterns of a switch that have matched no name, among those that `is_final` picks. Each is given once.
    pub fn take_unmatched(&mut self, switch: Switch, is_final: impl Fn(&str) -> bool) -> Vec<String> {
        let texts = self.patterns[switch.index()].iter().map(Pattern::to_string);
        texts.filter(|text| is_final(text) && self.settled.insert(text.clone())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_words_turn_a_switch_on_and_off() {
        let mut rules = Rules::new();
        for (words, expected) in [(["1", "True", "ON\r", "'yes'"], true), (["0", "false", " Off", ""], false)] {
            for word in words {
                rules.set(Switch::Compare, word);
                assert_eq!(rules.is_on(Switch::Compare, "acme::anything"), expected, "{word:?}");
                assert!(!rules.is_on(Switch::Trace, "acme::anything"));
                assert!(rules.take_unmatched(Switch::Compare, |_| true).is_empty());
            }
        }
    }

    #[test]
    fn a_pattern_that_matched_nothing_is_reported_once() {
        let mut rules = Rules::new();
        rules.set(Switch::Trace, "batch_*,-batch_nrom_stats,acme::*");
        assert!(rules.is_on(Switch::Trace, "batch_norm_stats"));
        assert_eq!(rules.take_unmatched(Switch::Trace, |text| !text.contains('*')), ["batch_nrom_stats"]);
        assert_eq!(rules.take_unmatched(Switch::Trace, |_| true), ["acme::*"]);
        assert!(rules.take_unmatched(Switch::Trace, |_| true).is_empty());
    }
}
