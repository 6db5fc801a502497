//! Puts a kernel's source together. It holds only our own files, names and numbers.

use super::target::Target;
use opdock_sdk::Result;
use opdock_sdk::compose::Combine;
use opdock_sdk::program::{Element, Number};
use std::fmt::Display;

/// The elements of a vector in the CPU's style.
pub const LANES: usize = 16;

pub struct Source(String);

impl Source {
    /// Starts with the library's prelude for values of `lanes` lanes, 1 or `LANES`, and with `access.cl`.
    pub fn new(target: &Target, lanes: usize) -> Result<Self> {
        let mut source = Self(String::new());
        source.define("LANES", lanes);
        if !target.properties.has_f64 {
            source.define("OPDOCK_NO_F64", 1);
        }
        source.append(include_str!("../../kernels/dialect.cl"));
        source.append(target.call.source_prelude()?);
        source.append(include_str!("../../kernels/access.cl"));
        Ok(source)
    }

    /// `value` may have several lines.
    pub fn define(&mut self, name: impl Display, value: impl Display) {
        self.0 += &format!("#define {name} {}\n", value.to_string().trim_end().replace('\n', " \\\n"));
    }

    pub fn append(&mut self, text: &str) {
        self.0 += text;
    }

    pub fn into_text(self) -> String {
        self.0
    }
}

/// As the prelude's macros name it, such as `BF16`.
pub fn type_name(element: impl Into<Element>) -> String {
    element.into().dtype().to_string().to_uppercase()
}

/// The instruction that combines two numbers, as the prelude's macros name it.
pub fn instruction_name(combine: Combine, number: Number) -> &'static str {
    match (combine, number) {
        (Combine::Sum | Combine::Max, Number::Bool) => "OR",
        (Combine::Product | Combine::Min, Number::Bool) => "AND",
        (Combine::Sum, _) => "ADD",
        (Combine::Product, _) => "MULTIPLY",
        (Combine::Min, _) => "MINIMUM",
        (Combine::Max, _) => "MAXIMUM",
    }
}
