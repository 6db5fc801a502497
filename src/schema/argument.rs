//! One argument of a schema.

use crate::ffi::abi::*;
use std::ffi::CString;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Type {
    I64 = OPDOCK_TYPE_I64,
    F64 = OPDOCK_TYPE_F64,
    Tensor = OPDOCK_TYPE_TENSOR,
    TensorList = OPDOCK_TYPE_TENSOR_LIST,
    I64List = OPDOCK_TYPE_I64_LIST,
    F64List = OPDOCK_TYPE_F64_LIST,
    Scalar = OPDOCK_TYPE_SCALAR,
    String = OPDOCK_TYPE_STRING,
    Group = OPDOCK_TYPE_GROUP,
    Program = OPDOCK_TYPE_PROGRAM,
}

impl Type {
    /// Whether the slot holds the value itself, not a pointer to it.
    pub fn is_number(self) -> bool {
        matches!(self, Self::I64 | Self::F64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum Access {
    In = OPDOCK_ACCESS_IN,
    Out = OPDOCK_ACCESS_OUT,
    InOut = OPDOCK_ACCESS_INOUT,
    New = OPDOCK_ACCESS_NEW,
}

/// How much memory two tensors may share when one of them is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sharing {
    None,
    SameView,
    Any,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Argument {
    pub name: String,
    pub c_name: CString,
    pub type_: Type,
    pub access: Access,
    pub optional: bool,
    /// Whether it is in host memory whatever the device.
    pub host: bool,
    pub(super) sharing: Sharing,
    pub(super) shares_with: Vec<String>,
}

impl Argument {
    /// Whether the call changes memory that the caller passed in.
    pub fn is_written(&self) -> bool {
        matches!(self.access, Access::Out | Access::InOut)
    }

    /// Whether the caller passes tensors in its slot.
    pub fn holds_tensors(&self) -> bool {
        matches!(self.type_, Type::Tensor | Type::TensorList) && self.access != Access::New
    }

    pub fn sharing_with(&self, other: &Argument) -> Sharing {
        if !self.is_written() && !other.is_written() {
            return Sharing::Any;
        }
        self.grants(other).max(other.grants(self))
    }

    fn grants(&self, other: &Argument) -> Sharing {
        if self.shares_with.contains(&other.name) { self.sharing } else { Sharing::None }
    }
}
