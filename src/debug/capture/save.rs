//! Turns a call into its stored form.

use super::format::{self, StoredCall, StoredInstruction, StoredLayout, StoredValue};
use crate::debug::files;
use crate::debug::snapshot::Snapshot;
use crate::dispatch::fallback::HostCopy;
use crate::registry::Op;
use crate::runtime::Device;
use crate::schema::Value;
use opdock_sdk::abi::*;
use opdock_sdk::{Result, Tensor};
use std::ffi::c_void;
use std::path::PathBuf;

pub struct Mismatch<'a> {
    pub op: &'a Op,
    pub device: &'a Device,
    pub copy: &'a HostCopy<'a>,
    pub inputs: &'a [Snapshot],
    pub expected: &'a [Snapshot],
    pub actual: &'a [Snapshot],
}

impl Mismatch<'_> {
    /// Writes the capture, and gives its path.
    /// `number` tells it from the operator's other captures on this kind of device.
    pub fn save(&self, difference: &str, number: u64) -> Result<PathBuf> {
        let mut storages = Vec::new();
        let values = (0..self.op.schema.arguments.len()).map(|index| self.copy.args().value(index));
        let call = StoredCall {
            schema: self.op.schema.text.clone(),
            device: self.device.name.clone(),
            difference: difference.into(),
            arguments: values.map(|value| stored(value, &mut storages)).collect(),
        };
        let stem = format!("{}.{}.{number}", self.op.name().replace("::", "."), self.device.kind_name);
        let path = files::path_for(&stem, "safetensors");
        format::write(&path, &call, [("input", self.inputs), ("expected", self.expected), ("actual", self.actual)])?;
        Ok(path)
    }
}

/// Gives an argument's stored form. `storages` numbers the allocations seen so far.
fn stored(value: Value, storages: &mut Vec<*mut c_void>) -> StoredValue {
    match value {
        // A call with a group is never compared, so its slot is absent too.
        Value::Absent | Value::Group => StoredValue::Absent,
        Value::I64(integer) => StoredValue::I64(integer),
        Value::F64(number) => StoredValue::F64(text(number)),
        Value::Tensor(tensor) => StoredValue::Tensor(layout(tensor, storages)),
        Value::TensorList(tensors) => StoredValue::TensorList(tensors.iter().map(|it| layout(it, storages)).collect()),
        Value::I64List(integers) => StoredValue::I64List(integers.into()),
        Value::F64List(numbers) => StoredValue::F64List(numbers.iter().copied().map(text).collect()),
        Value::Scalar(&opdock_scalar { kind, integer, real, imaginary, .. }) => {
            StoredValue::Scalar { kind, integer, real: text(real), imaginary: text(imaginary) }
        }
        Value::String(string) => StoredValue::String(string.to_string_lossy().into()),
        Value::Program(program) => StoredValue::Program(program.raw_instructions().iter().map(instruction).collect()),
    }
}

fn text(number: f64) -> String {
    format!("{number:?}")
}

fn instruction(raw: &opdock_instruction) -> StoredInstruction {
    let opdock_instruction { opcode, dtype, operands, slot, integer, real } = *raw;
    StoredInstruction {
        opcode,
        dtype_code: dtype.code,
        dtype_bits: dtype.bits,
        operands,
        slot,
        integer,
        real: text(real),
    }
}

fn layout(tensor: &Tensor, storages: &mut Vec<*mut c_void>) -> StoredLayout {
    let opdock_tensor { data, dtype, byte_offset, .. } = *tensor.raw();
    let storage = storages.iter().position(|&known| known == data).unwrap_or_else(|| {
        storages.push(data);
        storages.len() - 1
    });
    let (shape, strides) = (tensor.shape().into(), tensor.strides().into());
    StoredLayout { dtype_code: dtype.code, dtype_bits: dtype.bits, shape, strides, storage, byte_offset }
}
