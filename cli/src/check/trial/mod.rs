//! One call of an operator with its right results, and everything that is verified about it.

mod array;
mod expected;
mod huge;
mod image;
mod placement;
mod run;

pub use array::Array;
pub use expected::{Expected, Precision, round, spacing};
pub use placement::Placement;

use super::requirement::Requirement;
use crate::client::{DType, Value};

pub struct Trial {
    op: &'static str,
    /// What a wrong value breaks.
    requirement: Requirement,
    values: Vec<(&'static str, Value)>,
    operands: Vec<Operand>,
    /// The call holds a bad index or offset, so it must fail.
    is_out_of_range: bool,
}

/// A tensor argument, or an item of a list of them.
pub struct Operand {
    name: &'static str,
    item: Option<usize>,
    dtype: DType,
    shape: Vec<i64>,
    /// `None` for an output, which starts as poison.
    before: Option<Vec<f64>>,
    /// `None` for an input, which must not change.
    after: Option<Vec<Expected>>,
    requirement: Option<Requirement>,
    /// With `Placement::InPlace`, it starts at this element of that earlier operand.
    within: Option<(&'static str, usize)>,
    /// The elements of a row are always adjacent.
    is_table: bool,
}

impl Trial {
    pub fn new(op: &'static str) -> Self {
        Self { op, requirement: Requirement::Values, values: Vec::new(), operands: Vec::new(), is_out_of_range: false }
    }

    pub fn citing(mut self, requirement: Requirement) -> Self {
        self.requirement = requirement;
        self
    }

    pub fn out_of_range(mut self) -> Self {
        self.is_out_of_range = true;
        self.citing(Requirement::BadIndex)
    }

    pub fn value(&mut self, name: &'static str, value: Value) {
        self.values.push((name, value));
    }

    pub fn integer(&mut self, name: &'static str, integer: i64) {
        self.value(name, Value::Integer(integer));
    }

    pub fn real(&mut self, name: &'static str, real: f64) {
        self.value(name, Value::Real(real));
    }

    pub fn integers(&mut self, name: &'static str, integers: impl IntoIterator<Item = usize>) {
        self.value(name, Value::Integers(integers.into_iter().map(|integer| integer as i64).collect()));
    }

    /// Repeating a name makes a list.
    pub fn input(&mut self, name: &'static str, array: &Array) -> &mut Operand {
        let operand = self.operand(name, array.dtype, &array.shape);
        operand.before = Some(array.values.clone());
        operand
    }

    pub fn optional_input(&mut self, name: &'static str, array: &Option<Array>) {
        if let Some(array) = array {
            self.input(name, array);
        }
    }

    pub fn output(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: &[i64],
        expected: impl IntoIterator<Item = Expected>,
    ) -> &mut Operand {
        self.operand(name, dtype, shape).becomes(expected)
    }

    fn operand(&mut self, name: &'static str, dtype: DType, shape: &[i64]) -> &mut Operand {
        let earlier = self.operands.iter_mut().filter(|operand| operand.name == name);
        let item = earlier.enumerate().map(|(item, operand)| operand.item = Some(item)).count();
        self.operands.push(Operand {
            name,
            item: (item > 0).then_some(item),
            dtype,
            shape: shape.to_vec(),
            before: None,
            after: None,
            requirement: None,
            within: None,
            is_table: false,
        });
        self.operands.last_mut().expect("one was just added")
    }
}

impl Operand {
    pub fn becomes(&mut self, expected: impl IntoIterator<Item = Expected>) -> &mut Self {
        let expected: Vec<_> = expected.into_iter().collect();
        assert_eq!(expected.len() as i64, self.shape.iter().product::<i64>(), "{}", self.name);
        self.after = Some(expected);
        self
    }

    pub fn citing(&mut self, requirement: Requirement) -> &mut Self {
        self.requirement = Some(requirement);
        self
    }

    pub fn may_lie_within(&mut self, name: &'static str, first_element: usize) -> &mut Self {
        self.within = Some((name, first_element));
        self
    }

    pub fn table(&mut self) -> &mut Self {
        self.is_table = true;
        self
    }

    fn repeats_along_first_dimension(&self) -> bool {
        let (Some(values), None, [count @ 2..=i64::MAX, ..]) = (&self.before, &self.after, &self.shape[..]) else {
            return false;
        };
        let slice = values.len() / *count as usize;
        values[slice..] == values[..values.len() - slice]
    }

    /// Such as `output[1, 0, 3]`.
    fn element(&self, mut flat: usize) -> String {
        let mut index = self.shape.clone();
        for size in index.iter_mut().rev() {
            (*size, flat) = (flat as i64 % *size, flat / *size as usize);
        }
        format!("{}{}{index:?}", self.name, self.item.map_or(String::new(), |item| format!("[{item}]")))
    }
}
