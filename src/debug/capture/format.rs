//! Reads and writes capture files. Users keep these, so every later version must read version 1.

use crate::debug::snapshot::Snapshot;
use opdock_sdk::abi::*;
use opdock_sdk::{DType, Error, Result, ensure, try_collect};
use safetensors::tensor::{Metadata, TensorView};
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::Path;

const VERSION: &str = "1";
const VERSION_KEY: &str = "opdock.capture_version";
const CALL_KEY: &str = "opdock.call";
const CHECKSUM_KEY: &str = "opdock.crc32";
/// The limit of the safetensors format.
const MAX_HEADER_BYTES: u64 = 100_000_000;

#[derive(Serialize, Deserialize)]
pub struct StoredCall {
    pub schema: String,
    pub device: String,
    pub difference: String,
    /// In schema order.
    pub arguments: Vec<StoredValue>,
}

/// One argument. Floats are text, since JSON has no NaN or infinity.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StoredValue {
    Absent,
    I64(i64),
    F64(String),
    Tensor(StoredLayout),
    TensorList(Vec<StoredLayout>),
    I64List(Vec<i64>),
    F64List(Vec<String>),
    Scalar { kind: i64, integer: i64, real: String, imaginary: String },
    String(String),
    Program(Vec<StoredInstruction>),
}

/// The fields of an `opdock_instruction`.
#[derive(Serialize, Deserialize)]
pub struct StoredInstruction {
    pub opcode: i32,
    pub dtype_code: u8,
    pub dtype_bits: u8,
    pub operands: [i32; 3],
    pub slot: i32,
    pub integer: i64,
    pub real: String,
}

/// Where a tensor's elements lie. Tensors with the same `storage` share memory.
#[derive(Serialize, Deserialize)]
pub struct StoredLayout {
    pub dtype_code: u8,
    pub dtype_bits: u8,
    pub shape: Vec<i64>,
    pub strides: Vec<i64>,
    pub storage: usize,
    pub byte_offset: u64,
}

pub struct Capture {
    pub call: StoredCall,
    pub inputs: Vec<Snapshot>,
    pub expected: Vec<Snapshot>,
}

/// DLPack's code and bits for each type that safetensors has a name for.
const DTYPES: [(u8, u8, Dtype); 14] = [
    (OPDOCK_DTYPE_BOOL, 8, Dtype::BOOL),
    (OPDOCK_DTYPE_INT, 8, Dtype::I8),
    (OPDOCK_DTYPE_INT, 16, Dtype::I16),
    (OPDOCK_DTYPE_INT, 32, Dtype::I32),
    (OPDOCK_DTYPE_INT, 64, Dtype::I64),
    (OPDOCK_DTYPE_UINT, 8, Dtype::U8),
    (OPDOCK_DTYPE_UINT, 16, Dtype::U16),
    (OPDOCK_DTYPE_UINT, 32, Dtype::U32),
    (OPDOCK_DTYPE_UINT, 64, Dtype::U64),
    (OPDOCK_DTYPE_FLOAT, 16, Dtype::F16),
    (OPDOCK_DTYPE_FLOAT, 32, Dtype::F32),
    (OPDOCK_DTYPE_FLOAT, 64, Dtype::F64),
    (OPDOCK_DTYPE_BFLOAT, 16, Dtype::BF16),
    (OPDOCK_DTYPE_COMPLEX, 64, Dtype::C64),
];

fn to_stored(dtype: DType) -> Option<Dtype> {
    DTYPES.iter().find(|&&(code, bits, _)| DType::new(code, bits) == dtype).map(|&(.., stored)| stored)
}

fn from_stored(stored: Dtype) -> Option<DType> {
    DTYPES.iter().find(|&&(.., known)| known == stored).map(|&(code, bits, _)| DType::new(code, bits))
}

pub fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the capture is damaged: {cause}"))
}

/// Covers the call's description, and each tensor's name, dtype, shape and data in order of name.
fn checksum(call: &str, tensors: &BTreeMap<String, TensorView>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(call.as_bytes());
    for (name, tensor) in tensors {
        let dtype = from_stored(tensor.dtype()).map(DType::raw).unwrap_or_default();
        hasher.update(name.as_bytes());
        hasher.update(&[dtype.code, dtype.bits]);
        tensor.shape().iter().for_each(|&size| hasher.update(&(size as u64).to_le_bytes()));
        hasher.update(tensor.data());
    }
    format!("{:08x}", hasher.finalize())
}

/// Writes a capture. `groups` pairs each prefix of names, such as `input`, with its tensors.
pub fn write(path: &Path, call: &StoredCall, groups: [(&str, &[Snapshot]); 3]) -> Result {
    let internal = |cause: &dyn std::fmt::Display| Error::new(OPDOCK_INTERNAL, cause.to_string());
    let mut tensors = BTreeMap::new();
    for (prefix, snapshots) in groups {
        for Snapshot { name, dtype, shape, bytes } in snapshots {
            let stored = to_stored(*dtype).ok_or_else(|| Error::unsupported(format!("safetensors has no {dtype}")))?;
            let view = TensorView::new(stored, shape.iter().map(|&size| size as usize).collect(), bytes);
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

fn cannot_read(cause: std::io::Error) -> Error {
    Error::system("cannot read it", cause)
}

fn not_safetensors(cause: impl std::fmt::Display) -> Error {
    Error::invalid(format!("it is not a whole safetensors file: {cause}"))
}

/// Reads only the start of the file, so that a large one of another kind is refused at once.
fn read_header(path: &Path) -> Result<Metadata> {
    let status = path.metadata().map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => Error::new(OPDOCK_NOT_FOUND, "there is no such file"),
        _ => cannot_read(cause),
    })?;
    ensure!(!status.is_dir(), "it is a folder; a capture is one of the .safetensors files in the debug folder");
    ensure!(status.is_file(), "it is not a regular file");

    let mut file = File::open(path).map_err(cannot_read)?;
    let after_length = status.len().checked_sub(8).ok_or_else(|| not_safetensors("it has no header"))?;
    let mut length = [0; 8];
    file.read_exact(&mut length).map_err(cannot_read)?;
    let length = u64::from_le_bytes(length);
    if length > after_length.min(MAX_HEADER_BYTES) {
        return Err(not_safetensors(format_args!("its header would have {length} bytes")));
    }
    let header: Metadata =
        serde_json::from_reader(std::io::BufReader::new(file.take(length))).map_err(not_safetensors)?;
    let (stated, present) = (header.data_len() as u64, after_length - length);
    if stated != present {
        return Err(not_safetensors(format_args!("its header describes {stated} bytes of data, but it has {present}")));
    }
    Ok(header)
}

pub fn read(path: &Path) -> Result<Capture> {
    let header = read_header(path)?;
    let field = |key: &str| header.metadata().as_ref().and_then(|metadata| metadata.get(key)).map(String::as_str);
    match field(VERSION_KEY) {
        Some(VERSION) => {}
        Some(other) => {
            let message = format!("the capture has format version {other:?}, but this library reads version {VERSION}");
            return Err(Error::new(OPDOCK_VERSION_MISMATCH, message));
        }
        None => return Err(Error::invalid(format!("it is not a capture: its metadata has no {VERSION_KEY}"))),
    }
    let bytes = std::fs::read(path).map_err(cannot_read)?;
    let tensors = SafeTensors::deserialize(&bytes).map_err(not_safetensors)?.tensors().into_iter().collect();
    let call = field(CALL_KEY).unwrap_or_default();
    if field(CHECKSUM_KEY) != Some(&checksum(call, &tensors)) {
        return Err(damaged("its checksum does not match its contents"));
    }
    let call = serde_json::from_str(call).map_err(damaged)?;
    Ok(Capture { call, inputs: snapshots(&tensors, "input.")?, expected: snapshots(&tensors, "expected.")? })
}

fn snapshots(tensors: &BTreeMap<String, TensorView>, prefix: &str) -> Result<Vec<Snapshot>> {
    let snapshot = |(name, tensor): (&str, &TensorView)| {
        let known = from_stored(tensor.dtype());
        let dtype = known.ok_or_else(|| damaged(format_args!("'{name}' has the dtype {:?}", tensor.dtype())))?;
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
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Vec<StoredValue>>(stored).unwrap()).unwrap(), stored);
    }
}
