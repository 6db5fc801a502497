//! The results of a run, as text and as JSON.

use super::Arguments;
use super::cases::topic;
use super::requirement::Failure;
use super::verdict::Verdict;
use crate::client::Identity;
use crate::table::Table;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;

pub struct Report {
    pub target: String,
    /// `None` if the adapter did not load.
    pub device: Option<Identity>,
    ranks: u32,
    seed: u64,
    pub records: Vec<Record>,
}

pub struct Record {
    pub name: String,
    pub verdict: Verdict,
    pub seconds: f64,
    /// Repeats this case alone.
    pub command: String,
}

/// How many cases ended in each of `Verdict::NAMES`.
pub fn counts(records: &[Record]) -> [usize; 5] {
    std::array::from_fn(|severity| records.iter().filter(|record| record.verdict.severity() == severity).count())
}

impl Record {
    /// With `indent` before each line but the first. The command stays as it is, even if it has several lines.
    pub fn explain(&self, failure: &Failure, indent: &str) -> String {
        let lines = format!("{}\n{}\nRepeat: ", failure.requirement, failure.message);
        lines.replace('\n', &format!("\n{indent}")) + &self.command
    }

    fn to_json(&self) -> Value {
        let (message, broken) = match &self.verdict {
            Verdict::Native | Verdict::Composite => (None, None),
            Verdict::Fallback(reason) | Verdict::Skipped(reason) => (Some(reason), None),
            Verdict::Failed(Failure { requirement, message }) => (Some(message), Some(requirement)),
        };
        json!({
            "name": self.name,
            "result": Verdict::NAMES[self.verdict.severity()],
            "message": message,
            "seconds": self.seconds,
            "requirement": broken.map(|it| json!({ "id": it.id(), "title": it.title() })),
            "command": self.command,
        })
    }
}

impl Report {
    pub fn new(target: &str, &Arguments { ranks, seed, .. }: &Arguments) -> Self {
        Self { target: target.into(), device: None, ranks, seed, records: Vec::new() }
    }

    fn failures(&self) -> impl Iterator<Item = (&Record, &Failure)> {
        self.records.iter().filter_map(|record| match &record.verdict {
            Verdict::Failed(failure) => Some((record, failure)),
            _ => None,
        })
    }

    pub fn has_failures(&self) -> bool {
        self.failures().next().is_some()
    }

    pub fn failures_so_far(&self) -> String {
        format!("{} failed", self.failures().count())
    }

    pub fn topics(&self) -> impl Iterator<Item = (&str, &[Record])> {
        let runs = self.records.chunk_by(|first, second| topic(&first.name) == topic(&second.name));
        runs.map(|records| (topic(&records[0].name), records))
    }

    pub fn to_json(&self) -> Value {
        json!({
            "device": self.device,
            "ranks": self.ranks,
            "seed": self.seed,
            "passed": !self.has_failures(),
            "counts": Verdict::NAMES.into_iter().zip(counts(&self.records)).collect::<BTreeMap<_, _>>(),
            "cases": self.records.iter().map(Record::to_json).collect::<Vec<_>>(),
        })
    }

    fn topic_table(&self) -> Table {
        let mut table = Table::new(&["topic", ">native", ">composite", ">fallback", ">skipped", ">failed", "note"]);
        for (topic, records) in self.topics() {
            let [native, composite, fallback, skipped, failed] =
                counts(records).map(|count| if count == 0 { "-".into() } else { count.to_string() });
            let note = records.iter().find_map(|record| match &record.verdict {
                Verdict::Fallback(reason) | Verdict::Skipped(reason) => Some(reason.as_str()),
                _ => None,
            });
            table.row(&[&topic, &native, &composite, &fallback, &skipped, &failed, &note.unwrap_or_default()]);
        }
        table
    }

    fn requirement_table(&self) -> Table {
        let mut broken = BTreeMap::new();
        for (record, failure) in self.failures() {
            broken.entry(failure.requirement).or_insert((0, &record.name)).0 += 1;
        }
        let mut table = Table::new(&["broken requirement", ">cases", "first"]);
        broken.iter().for_each(|(requirement, (count, first))| table.row(&[requirement, count, first]));
        table
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (record, failure) in self.failures() {
            writeln!(formatter, "FAILED {}\n  {}\n", record.name, record.explain(failure, "  "))?;
        }
        let Some(device) = &self.device else { return writeln!(formatter, "No other case could run.") };
        writeln!(formatter, "{}", self.topic_table())?;
        if self.has_failures() {
            writeln!(formatter, "{}", self.requirement_table())?;
        }
        let counts =
            counts(&self.records).into_iter().zip(Verdict::NAMES).map(|(count, name)| format!("{count} {name}"));
        let seconds = self.records.iter().map(|record| record.seconds).sum::<f64>();
        let ending = if self.has_failures() { "failed" } else { "passed" };
        writeln!(formatter, "{} {ending} in {seconds:.1} s: {}", device.name, counts.collect::<Vec<_>>().join(", "))
    }
}
