//! The results of a run as JUnit XML, with one suite for each topic.

use super::report::{Record, Report, counts};
use super::verdict::Verdict;
use crate::output::printable;
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};
use quick_xml::writer::ElementWriter;
use std::io::{Result, Write};

pub fn write(report: &Report, mut file: impl Write) -> Result<()> {
    let mut xml = Writer::new_with_indent(Vec::new(), ' ', 2);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let name = format!("opdock check {}", report.target);
    totals(xml.create_element("testsuites"), &name, &report.records).write_inner_content(|xml| {
        for (topic, records) in report.topics() {
            let suite = totals(xml.create_element("testsuite"), topic, records);
            suite.write_inner_content(|xml| records.iter().try_for_each(|record| case(xml, topic, record)))?;
        }
        Ok(())
    })?;
    file.write_all(&xml.into_inner())
}

fn totals<'a, W: Write>(element: ElementWriter<'a, W>, name: &str, records: &[Record]) -> ElementWriter<'a, W> {
    let [_, _, fallback, skipped, failed] = counts(records);
    element.with_attributes([
        ("name", &*printable(name)),
        ("tests", &*records.len().to_string()),
        ("failures", &*failed.to_string()),
        ("errors", "0"),
        ("skipped", &*(fallback + skipped).to_string()),
        ("time", &*format!("{:.3}", records.iter().map(|record| record.seconds).sum::<f64>())),
    ])
}

fn case(xml: &mut Writer<impl Write>, topic: &str, record: &Record) -> Result<()> {
    let time = format!("{:.3}", record.seconds);
    let attributes = [("classname", topic), ("name", &record.name), ("time", &time)];
    let element = xml.create_element("testcase").with_attributes(attributes);
    let skipped = |xml: &mut Writer<_>, reason: String| {
        xml.create_element("skipped").with_attribute(("message", &*printable(&reason))).write_empty().map(drop)
    };
    match &record.verdict {
        Verdict::Native | Verdict::Composite => element.write_empty(),
        Verdict::Fallback(reason) => element.write_inner_content(|xml| skipped(xml, format!("fallback: {reason}"))),
        Verdict::Skipped(reason) => element.write_inner_content(|xml| skipped(xml, reason.clone())),
        Verdict::Failed(failure) => element.write_inner_content(|xml| {
            let attributes = [("type", &*failure.requirement.id()), ("message", &*printable(&failure.message))];
            let text = printable(&record.explain(failure, ""));
            xml.create_element("failure")
                .with_attributes(attributes)
                .write_text_content(BytesText::new(&text))
                .map(drop)
        }),
    }
    .map(drop)
}
