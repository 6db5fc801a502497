//! Reads and writes capture files. Users keep these, so every later version must read version 1.

use crate::debug::snapshot::Snapshot;
use opdock_sdk::abi::*;
use opdock_sdk::{DType, Error, Result, try_collect};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

const VERSION: &str = "1";
const VERSION_KEY: &str = "opdock.capture_version";
const CALL_KEY: &str = "opdock.call";
const CHECKSUM_KEY: &str = "opdock.crc32";

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub schema: String,
    pub device: String,
    pub difference: String,
    /// In schema order.
    pub arguments: Vec<Value>,
}

/// Floats are text, since JSON has no NaN or infinity.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Value {
    Absent,
    I64(i64),
    F64(String),
    Tensor(Layout),
    TensorList(Vec<Layout>),
    I64List(Vec<i64>),
    F64List(Vec<String>),
    Scalar { kind: i64, integer: i64, real: String, imaginary: String },
    String(String),
}

/// Where a tensor's elements lie. Tensors with the same `storage` share memory.
#[derive(Serialize, Deserialize)]
pub struct Layout {
    pub dtype_code: u8,
    pub dtype_bits: u8,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub storage: usize,
    pub byte_offset: u64,
}

pub struct Capture {
    pub call: Call,
    pub inputs: Vec<Snapshot>,
    pub expected: Vec<Snapshot>,
}

const DTYPES: [(DType, Dtype); 14] = [
    (DType::BOOL, Dtype::BOOL),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::new(OPDOCK_DTYPE_UINT, 16), Dtype::U16),
    (DType::new(OPDOCK_DTYPE_UINT, 32), Dtype::U32),
    (DType::new(OPDOCK_DTYPE_UINT, 64), Dtype::U64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::new(OPDOCK_DTYPE_COMPLEX, 64), Dtype::C64),
];

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the capture is damaged: {cause}"))
}

/// Covers the call's description, and each tensor's name, dtype, shape and data in order of name.
fn checksum(call: &str, tensors: &BTreeMap<String, TensorView>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(call.as_bytes());
    for (name, tensor) in tensors {
        let stored = DTYPES.iter().find(|(_, stored)| *stored == tensor.dtype());
        hasher.update(name.as_bytes());
        hasher.update(&stored.map_or([0, 0], |(dtype, _)| [dtype.code, dtype.bits]));
        tensor.shape().iter().for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
        hasher.update(tensor.data());
    }
    format!("{:08x}", hasher.finalize())
}

/// `groups` pairs each prefix of names, such as `input`, with its tensors.
pub fn write(path: &Path, call: &Call, groups: [(&str, &[Snapshot]); 3]) -> Result {
    let internal = |cause: &dyn std::fmt::Display| Error::new(OPDOCK_INTERNAL, cause.to_string());
    let mut tensors = BTreeMap::new();
    for (prefix, snapshots) in groups {
        for Snapshot { name, dtype, shape, bytes } in snapshots {
            let stored = DTYPES.iter().find(|(known, _)| known == dtype);
            let (_, stored) = stored.ok_or_else(|| Error::unsupported(format!("safetensors has no {dtype}")))?;
            let view = TensorView::new(*stored, shape.iter().map(|&size| size as usize).collect(), bytes);
            tensors.insert(format!("{prefix}.{name}"), view.map_err(|cause| internal(&cause))?);
        }
    }
    let call = serde_json::to_string(call).map_err(|cause| internal(&cause))?;
    let metadata = [(VERSION_KEY, VERSION.into()), (CHECKSUM_KEY, checksum(&call, &tensors)), (CALL_KEY, call)];
    let metadata = HashMap::from(metadata.map(|(key, value)| (key.into(), value)));
    // This renames the file into place, so one with the final name is always whole.
    safetensors::serialize_to_file(tensors, Some(metadata), path)
        .map_err(|cause| Error::new(OPDOCK_SYSTEM_ERROR, format!("cannot write {}: {cause}", path.display())))
}

pub fn read(path: &Path) -> Result<Capture> {
    if !path.is_file() {
        return Err(Error::new(OPDOCK_NOT_FOUND, "there is no such file"));
    }
    let bytes = std::fs::read(path).map_err(|cause| Error::system("cannot read it", cause))?;
    let unreadable = |cause| Error::invalid(format!("it is not a whole safetensors file: {cause}"));
    let (_, header) = SafeTensors::read_metadata(&bytes).map_err(unreadable)?;
    let field = |key: &str| header.metadata().as_ref().and_then(|metadata| metadata.get(key)).map(String::as_str);
    match field(VERSION_KEY) {
        Some(VERSION) => {}
        Some(other) => {
            let message = format!("the capture has format version {other:?}, but this library reads version {VERSION}");
            return Err(Error::new(OPDOCK_VERSION_MISMATCH, message));
        }
        None => return Err(Error::invalid(format!("it is not a capture: its metadata has no {VERSION_KEY}"))),
    }
    let tensors = SafeTensors::deserialize(&bytes).map_err(unreadable)?.tensors().into_iter().collect();
    let call = field(CALL_KEY).unwrap_or_default();
    if field(CHECKSUM_KEY) != Some(&checksum(call, &tensors)) {
        return Err(damaged("its checksum does not match its contents"));
    }
    let call = serde_json::from_str(call).map_err(damaged)?;
    Ok(Capture { call, inputs: snapshots(&tensors, "input.")?, expected: snapshots(&tensors, "expected.")? })
}

fn snapshots(tensors: &BTreeMap<String, TensorView>, prefix: &str) -> Result<Vec<Snapshot>> {
    let snapshot = |(name, tensor): (&str, &TensorView)| {
        let known = DTYPES.iter().find(|(_, stored)| *stored == tensor.dtype());
        let &(dtype, _) = known.ok_or_else(|| damaged(format_args!("'{name}' has the dtype {:?}", tensor.dtype())))?;
        let shape = tensor.shape().iter().map(|&size| size as i64).collect();
        Ok(Snapshot { name: name.into(), dtype, shape, bytes: try_collect(tensor.data().iter().copied())? })
    };
    tensors.iter().filter_map(|(name, tensor)| Some((name.strip_prefix(prefix)?, tensor))).map(snapshot).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The stored capture of release 1.0 has the other kinds.
    #[test]
    fn every_kind_of_argument_keeps_its_stored_form() {
        let stored = concat!(
            r#"["absent",{"i64":-3},{"f64_list":["NaN"]},"#,
            r#"{"scalar":{"kind":3,"integer":0,"real":"1.0","imaginary":"-inf"}}]"#
        );
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Vec<Value>>(stored).unwrap()).unwrap(), stored);
    }
}
