//! Operators, their schemas and their routes.

use super::{Device, Result, check, described, output, text};
use opdock::capi::*;
use opdock_sdk::abi::*;
use opdock_sdk::c_text;

pub struct Op {
    pub(super) handle: *const opdock_op,
    pub name: String,
    pub schema: String,
    pub arguments: Vec<Argument>,
}

pub struct Argument {
    pub name: String,
    /// An `OPDOCK_TYPE_*` value.
    pub value_type: i32,
    /// An `OPDOCK_ACCESS_*` value.
    pub access: i32,
    /// It is in host memory whatever the device.
    pub on_host: bool,
    is_optional: bool,
}

/// As `opdock_route_info`.
pub struct Route {
    pub route: i64,
    pub reason: String,
    pub adapter: String,
    pub declined_calls: u64,
    pub composite_calls: u64,
    pub fallback_calls: u64,
}

impl Op {
    pub fn all() -> Result<Vec<Self>> {
        // SAFETY: each call writes its output.
        unsafe {
            let count = output(|out| opdock_op_count(out))?;
            (0..count).map(|index| Self::describe(output(|out| opdock_op_at(index, out))?)).collect()
        }
    }

    pub fn find(name: &str) -> Result<Self> {
        // SAFETY: the name is C text, and the call writes the handle.
        Self::describe(unsafe { output(|out| opdock_op_find(c_text(name).as_ptr(), out)) }?)
    }

    pub(super) fn describe(handle: *const opdock_op) -> Result<Self> {
        // SAFETY: the handle is the library's, and each call fills in its struct, with C text.
        unsafe {
            let info = described(|out| opdock_op_describe(handle, out))?;
            let arguments = (0..info.argument_count).map(|index| {
                let opdock_argument_info { name, value_type, access, flags, .. } =
                    described(|out| opdock_op_argument_describe(handle, index, out))?;
                let [on_host, is_optional] = [OPDOCK_ARGUMENT_HOST, OPDOCK_ARGUMENT_OPTIONAL].map(|it| flags & it != 0);
                Ok(Argument { name: text(name), value_type, access, on_host, is_optional })
            });
            let arguments = arguments.collect::<Result<_>>()?;
            Ok(Self { handle, name: text(info.name), schema: text(info.schema), arguments })
        }
    }

    /// Whether it cannot run without a group.
    pub fn is_collective(&self) -> bool {
        self.arguments.iter().any(|argument| argument.value_type == OPDOCK_TYPE_GROUP && !argument.is_optional)
    }

    /// Operators defined at run time have a namespace.
    #[cfg(test)]
    pub fn is_built_in(&self) -> bool {
        !self.name.contains("::")
    }

    pub fn route(&self, device: &Device) -> Result<Route> {
        // SAFETY: both handles are permanent, and the call fills in the struct, with C text.
        unsafe {
            let opdock_route_info { route, reason, adapter, declined_calls, composite_calls, fallback_calls, .. } =
                described(|out| opdock_op_route_describe(self.handle, device.handle, out))?;
            let (reason, adapter) = (text(reason), text(adapter));
            Ok(Route { route, reason, adapter, declined_calls, composite_calls, fallback_calls })
        }
    }
}

impl Route {
    pub fn name(&self) -> &'static str {
        Self::name_of(self.route)
    }

    pub fn name_of(route: i64) -> &'static str {
        match route {
            OPDOCK_ROUTE_NATIVE => "native",
            OPDOCK_ROUTE_COMPOSITE => "composite",
            OPDOCK_ROUTE_FALLBACK => "fallback",
            _ => "none",
        }
    }
}

/// Turns an `OPDOCK_DEBUG_*` switch on for the operators that `patterns` match, and off for all others.
pub fn debug_set(which: i32, patterns: &str) -> Result {
    // SAFETY: the patterns are C text.
    check(unsafe { opdock_debug_set(which, c_text(patterns).as_ptr()) })
}
