//! Finds what is wrong with a call's buffers after it.

use super::allowed::{decode, show};
use super::image::{Images, Poison};
use super::operands::{Operand, Trial, View};
use crate::client::{NewTensor, Op};
use crate::harness::requirement::{Failure, Requirement};

/// The values of a call's outputs.
#[derive(Default, PartialEq)]
pub struct Results(Vec<(&'static str, Vec<f64>)>);

impl Results {
    /// Of an argument, with the items of a list one after the other. Empty if it was absent.
    pub fn of(&self, argument: &str) -> Vec<f64> {
        self.0.iter().filter(|(name, _)| *name == argument).flat_map(|(_, values)| values.clone()).collect()
    }
}

/// A call's buffers before it and after it.
pub struct Change<'a> {
    pub trial: &'a Trial,
    pub before: &'a Images,
    pub after: &'a [Vec<u8>],
}

impl Change<'_> {
    /// Checks the outputs, and that nothing else has changed.
    pub fn check_all(&self, op: &Op, new_tensors: &[NewTensor]) -> Result<(), Failure> {
        self.check_outputs(op, new_tensors)?;
        self.check_unchanged(|operand| operand.after.is_none())
    }

    /// Compares the outputs with the reference.
    pub fn check_outputs(&self, op: &Op, new_tensors: &[NewTensor]) -> Result<Results, Failure> {
        let mut results = Results::default();
        for (operand, View { buffer, layout }) in self.operands().filter(|(operand, _)| operand.after.is_some()) {
            let values = if operand.argument(op).is_new {
                self.check_values(operand, &self.read_new_tensor(op, operand, new_tensors)?, None)?
            } else {
                let poison = Poison::of(operand.dtype, *buffer);
                self.check_values(operand, &layout.gather(&self.after[*buffer]), Some(poison))?
            };
            results.0.push((operand.name, values));
        }
        Ok(results)
    }

    /// Fails if a byte has changed in an operand that `must_stay`, or outside all operands.
    pub fn check_unchanged(&self, must_stay: impl Fn(&Operand) -> bool) -> Result<(), Failure> {
        let before = &self.before.buffers;
        // With the permitted changes undone, any difference is a fault.
        let mut after = self.after.to_vec();
        for (operand, View { buffer, layout }) in self.operands().filter(|(operand, _)| !must_stay(operand)) {
            for at in layout.byte_positions() {
                let element = at..at + operand.dtype.size();
                after[*buffer][element.clone()].copy_from_slice(&before[*buffer][element]);
            }
        }
        let changed = || self.operands().filter(|(_, view)| after[view.buffer] != before[view.buffer]);
        for (operand, view) in changed() {
            check_elements_unchanged(operand, view, &before[view.buffer], &after[view.buffer])?;
        }
        match changed().next() {
            Some((operand, view)) => Err(stray_write(operand, view, &before[view.buffer], &after[view.buffer])),
            None => Ok(()),
        }
    }

    fn operands(&self) -> impl Iterator<Item = (&Operand, &View)> {
        self.trial.operands.iter().zip(&self.before.views)
    }

    fn read_new_tensor(&self, op: &Op, operand: &Operand, made: &[NewTensor]) -> Result<Vec<u8>, Failure> {
        let Operand { name, dtype, shape, .. } = operand;
        let Some(NewTensor { tensor, .. }) = made.iter().find(|it| op.arguments[it.argument].name == *name) else {
            return Err(Requirement::Written.fail(format!("'{name}' was not made")));
        };
        let layout = tensor.layout();
        self.trial.requirement.unless(layout.dtype == *dtype && layout.shape == *shape, || {
            format!("'{name}' is {}{:?} but should be {dtype}{shape:?}", layout.dtype, layout.shape)
        })?;
        Ok(tensor.read()?)
    }

    /// Gives the values of an output's elements, unless one is unwritten or wrong.
    fn check_values(&self, operand: &Operand, bytes: &[u8], poison: Option<Poison>) -> Result<Vec<f64>, Failure> {
        let dtype = operand.dtype;
        let expected = operand.after.as_deref().unwrap_or_default();
        let values = Vec::from_iter(bytes.chunks(dtype.size()).map(|element| decode(dtype, element)));
        let element_at = |flat: usize| &bytes[flat * dtype.size()..][..dtype.size()];
        let is_poisoned = |flat: usize| poison.is_some_and(|poison| poison.is_in(element_at(flat)));
        // An integer may equal the poison by chance.
        let is_wrong =
            |&flat: &usize| !expected[flat].admits(dtype, element_at(flat)) || dtype.is_float() && is_poisoned(flat);
        let mut wrong = (0..expected.len()).filter(is_wrong);
        let Some(first) = wrong.next() else { return Ok(values) };

        let element = operand.element_label(first);
        let share = format!("{} of {} elements wrong", 1 + wrong.count(), expected.len());
        if is_poisoned(first) && operand.before.is_none() {
            return Err(Requirement::Written.fail(format!("{element} was not written, or was read first ({share})")));
        }
        let result = show(dtype, element_at(first));
        let mut message = format!("{element} is {result} but should be {} ({share})", expected[first].describe(dtype));
        if let Some(explain) = &operand.explanation {
            message += &format!("; {}", explain(first));
        }
        Err(operand.requirement.unwrap_or(self.trial.requirement).fail(message))
    }
}

fn check_elements_unchanged(operand: &Operand, view: &View, before: &[u8], after: &[u8]) -> Result<(), Failure> {
    let dtype = operand.dtype;
    for (flat, at) in view.layout.byte_positions().into_iter().enumerate() {
        let [old, new] = [before, after].map(|bytes| &bytes[at..at + dtype.size()]);
        Requirement::Inputs.unless(old == new, || {
            let [old, new] = [old, new].map(|element| show(dtype, element));
            format!("{} changed from {old} to {new}", operand.element_label(flat))
        })?;
    }
    Ok(())
}

/// For a buffer that differs outside the operand's elements.
fn stray_write(operand: &Operand, View { layout, .. }: &View, before: &[u8], after: &[u8]) -> Failure {
    let at = before.iter().zip(after).position(|(old, new)| old != new).expect("the buffers differ");
    let extent = match layout.extent() {
        Some(extent) if !extent.is_empty() => extent,
        _ => layout.byte_offset..layout.byte_offset,
    };
    let position = if at < extent.start {
        format!("{} bytes before the start", extent.start - at)
    } else if at >= extent.end {
        format!("{} bytes past the end", at - extent.end)
    } else {
        format!("in a gap between the elements, {} bytes from the start", at - extent.start)
    };
    Requirement::Bounds.fail(format!("memory was written {position} of '{}'", operand.name))
}
