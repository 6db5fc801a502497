//! Turns a call into its stored form.

use super::format::{self, Call, Instruction, Layout, Value};
use crate::debug::files;
use crate::debug::snapshot::Snapshot;
use crate::dispatch::fallback::HostCopy;
use crate::registry::Op;
use crate::runtime::Device;
use crate::schema;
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
    /// `number` tells it from the operator's other captures on this kind of device.
    pub fn save(&self, difference: &str, number: u64) -> Result<PathBuf> {
        let mut storages = Vec::new();
        let values = (0..self.op.schema.arguments.len()).map(|index| self.copy.args().value(index));
        let call = Call {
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

/// `storages` numbers the allocations seen so far.
fn stored(value: schema::Value, storages: &mut Vec<*mut c_void>) -> Value {
    match value {
        // A call with a group is never compared, so its slot is absent too.
        schema::Value::Absent | schema::Value::Group => Value::Absent,
        schema::Value::I64(integer) => Value::I64(integer),
        schema::Value::F64(number) => Value::F64(text(number)),
        schema::Value::Tensor(tensor) => Value::Tensor(layout(tensor, storages)),
        schema::Value::TensorList(tensors) => {
            Value::TensorList(tensors.iter().map(|it| layout(it, storages)).collect())
        }
        schema::Value::I64List(integers) => Value::I64List(integers.into()),
        schema::Value::F64List(numbers) => Value::F64List(numbers.iter().copied().map(text).collect()),
        schema::Value::Scalar(&opdock_scalar { kind, integer, real, imaginary, .. }) => {
            Value::Scalar { kind, integer, real: text(real), imaginary: text(imaginary) }
        }
        schema::Value::String(string) => Value::String(string.to_string_lossy().into()),
        schema::Value::Program(program) => Value::Program(program.raw_instructions().iter().map(instruction).collect()),
    }
}

fn text(number: f64) -> String {
    format!("{number:?}")
}

fn instruction(raw: &opdock_instruction) -> Instruction {
    let opdock_instruction { opcode, dtype, operands, slot, integer, real } = *raw;
    Instruction { opcode, dtype_code: dtype.code, dtype_bits: dtype.bits, operands, slot, integer, real: text(real) }
}

fn layout(tensor: &Tensor, storages: &mut Vec<*mut c_void>) -> Layout {
    let opdock_tensor { data, dtype, byte_offset, .. } = *tensor.raw();
    let storage = storages.iter().position(|&known| known == data).unwrap_or_else(|| {
        storages.push(data);
        storages.len() - 1
    });
    let (shape, strides) = (tensor.shape().into(), tensor.strides().into());
    Layout { dtype_code: dtype.code, dtype_bits: dtype.bits, shape, strides, storage, byte_offset }
}
