//! What a call's buffers hold before it, and what is wrong with them after it.

use super::placement::{GUARD_BYTES, Placement};
use super::{Operand, Trial};
use crate::check::requirement::{Failure, Requirement};
use crate::client::{DType, Layout};

/// The host's copy of every buffer of a call.
pub struct Images {
    /// For each operand, its buffer and its place there.
    pub views: Vec<(usize, Layout)>,
    pub buffers: Vec<Vec<u8>>,
}

/// A signalling NaN, or a large negative integer, that names its buffer: a kernel that reads it spoils its result,
/// and a kernel that copies it leaves a trace.
fn poison(dtype: DType, buffer: usize) -> Vec<u8> {
    let tag = 1 + buffer as u64 % 63;
    let bits = match dtype {
        DType::F16 => 0x7d00,
        DType::BF16 => 0x7f80,
        DType::F32 => 0x7fa5_a500,
        DType::F64 => 0x7ff5_a5a5_a5a5_a500,
        _ => 0xa5a5_a5a5_a5a5_a580,
    };
    (bits | tag).to_le_bytes()[..dtype.size()].to_vec()
}

/// Whether an element is `poison`, or the quiet NaN that arithmetic makes of it.
fn is_poison(dtype: DType, element: &[u8], poison: &[u8]) -> bool {
    let quiet_bit = match dtype {
        DType::F16 => 1 << 9,
        DType::BF16 => 1 << 6,
        DType::F32 => 1 << 22,
        DType::F64 => 1 << 51,
        _ => 0,
    };
    let bits = |bytes: &[u8]| bytes.iter().rev().fold(0u64, |bits, &byte| bits << 8 | u64::from(byte)) | quiet_bit;
    bits(element) == bits(poison)
}

impl Images {
    pub fn new(trial: &Trial, placement: Placement) -> Self {
        let mut images = Self { views: Vec::new(), buffers: Vec::new() };
        for (index, operand) in trial.operands.iter().enumerate() {
            let size = operand.dtype.size();
            let mut layout = placement.layout(operand, index);
            let buffer = match operand.within.filter(|_| placement == Placement::InPlace) {
                Some((name, first)) => {
                    layout.byte_offset += first * size;
                    let whole = trial.operands.iter().position(|other| other.name == name);
                    images.views[whole.expect("an operand lies within an earlier one")].0
                }
                None => {
                    // A kernel that takes the tensor for contiguous stays inside the buffer too.
                    let dense_end = layout.byte_offset + operand.shape.iter().product::<i64>() as usize * size;
                    let end = layout.extent().map_or(0, |extent| extent.end).max(dense_end) + GUARD_BYTES;
                    images.buffers.push(poison(operand.dtype, images.buffers.len()).repeat(end / size));
                    images.buffers.len() - 1
                }
            };
            for (at, &value) in layout.byte_positions().into_iter().zip(operand.before.iter().flatten()) {
                operand.dtype.encode(value, &mut images.buffers[buffer][at..]);
            }
            images.views.push((buffer, layout));
        }
        images
    }

    /// Gives the elements of the output at `index` in row-major order, unless one is unwritten or wrong.
    pub fn check_output(&self, trial: &Trial, index: usize, after: &[Vec<u8>]) -> Result<Vec<u8>, Failure> {
        let (buffer, layout) = &self.views[index];
        let bytes = layout.gather(&after[*buffer]);
        check_values(trial, &trial.operands[index], &bytes, Some(&poison(layout.dtype, *buffer))).map(|()| bytes)
    }

    /// Fails if a byte has changed outside the operands that `may_change`.
    pub fn check_rest(
        &self,
        trial: &Trial,
        after: &[Vec<u8>],
        may_change: impl Fn(&Operand) -> bool,
    ) -> Result<(), Failure> {
        let mut rest = after.to_vec();
        let operands = || trial.operands.iter().zip(&self.views);
        for (operand, (buffer, layout)) in operands().filter(|(operand, _)| may_change(operand)) {
            for element in layout.byte_positions().into_iter().map(|at| at..at + operand.dtype.size()) {
                rest[*buffer][element.clone()].copy_from_slice(&self.buffers[*buffer][element]);
            }
        }
        for (operand, (buffer, layout)) in operands().filter(|(_, view)| rest[view.0] != self.buffers[view.0]) {
            let (old, new, size) = (&self.buffers[*buffer], &rest[*buffer], operand.dtype.size());
            let mut elements = layout.byte_positions().into_iter().enumerate();
            if let Some((flat, at)) = elements.find(|&(_, at)| old[at..at + size] != new[at..at + size]) {
                let [old, new] = [old, new].map(|bytes| show(operand.dtype, decode(operand.dtype, &bytes[at..])));
                return Err(Requirement::Inputs.fail(format!("{} changed from {old} to {new}", operand.element(flat))));
            }
        }
        for (operand, (buffer, layout)) in operands() {
            let Some(at) = self.buffers[*buffer].iter().zip(&rest[*buffer]).position(|(old, new)| old != new) else {
                continue;
            };
            let (start, end) = match layout.extent().filter(|extent| !extent.is_empty()) {
                Some(extent) => (extent.start, extent.end),
                None => (layout.byte_offset, layout.byte_offset),
            };
            let place = match at {
                _ if at < start => format!("{} bytes before the start", start - at),
                _ if at >= end => format!("{} bytes past the end", at - end),
                _ => format!("in a gap between the elements, {} bytes from the start", at - start),
            };
            return Err(Requirement::Bounds.fail(format!("memory was written {place} of '{}'", operand.name)));
        }
        Ok(())
    }
}

/// Compares the elements of an output with the reference.
pub fn check_values(trial: &Trial, operand: &Operand, bytes: &[u8], poison: Option<&[u8]>) -> Result<(), Failure> {
    let (dtype, Some(expected)) = (operand.dtype, &operand.after) else { return Ok(()) };
    let elements: Vec<_> = bytes.chunks(dtype.size()).collect();
    let is_poisoned = |flat: usize| poison.is_some_and(|poison| is_poison(dtype, elements[flat], poison));
    let is_wrong = |&flat: &usize| {
        !expected[flat].admits(dtype, decode(dtype, elements[flat])) || dtype.is_float() && is_poisoned(flat)
    };
    let wrong: Vec<usize> = (0..expected.len()).filter(is_wrong).collect();
    let Some(&first) = wrong.first() else { return Ok(()) };
    let (element, share) = (operand.element(first), format!("{} of {} elements wrong", wrong.len(), expected.len()));
    if is_poisoned(first) && operand.before.is_none() {
        return Err(Requirement::Written.fail(format!("{element} was not written, or was read first ({share})")));
    }
    let (low, high) = expected[first].range(dtype);
    let [result, value, low_text, high_text] =
        [decode(dtype, elements[first]), expected[first].value, low, high].map(|number| show(dtype, number));
    let range = if low < high { format!(", from {low_text} to {high_text}") } else { String::new() };
    let requirement = operand.requirement.unwrap_or(trial.requirement);
    Err(requirement.fail(format!("{element} is {result} but should be {value}{range} ({share})")))
}

fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    dtype.decode(bytes).unwrap_or(f64::NAN)
}

fn show(dtype: DType, value: f64) -> String {
    match dtype {
        DType::F64 => format!("{value:?}"),
        _ if dtype.is_float() => format!("{:?}", value as f32),
        _ => value.to_string(),
    }
}
