//! The arguments of a trial: what each holds before the call, and what it must hold after it.

use super::allowed::Allowed;
use super::array::{Array, RawArray};
use crate::client::{Argument, Buffer, Call, Context, DType, Group, Layout, Op, Result, Tensor, Value};
use crate::harness::requirement::Requirement;
use opdock::capi::OPDOCK_TYPE_TENSOR;
use std::sync::Arc;

/// One call of an operator, with its right results.
pub struct Trial {
    pub(super) op: &'static str,
    /// What a wrong value breaks.
    pub(super) requirement: Requirement,
    /// The arguments that are no tensors.
    values: Vec<(&'static str, Value)>,
    pub(super) operands: Vec<Operand>,
    /// The call holds a bad index or offset, so it must fail.
    pub(super) bad_index: Option<BadIndex>,
}

/// What a call with a bad index does, besides failing.
#[derive(Clone, Copy, PartialEq)]
pub enum BadIndex {
    ChangesNoWeight,
    StillGivesResults,
}

/// Says how the element at a row-major position comes about.
type Explanation = Box<dyn Fn(usize) -> String + Send + Sync>;

/// A tensor argument, or an item of a list of them.
pub struct Operand {
    pub name: &'static str,
    /// Its place in a list of several.
    item: Option<usize>,
    pub dtype: DType,
    pub shape: Vec<i64>,
    /// `None` for an output, which starts as poison. As in `RawArray`.
    pub(super) before: Option<Vec<u64>>,
    /// `None` for an input, which must not change.
    pub(super) after: Option<Vec<Allowed>>,
    pub(super) explanation: Option<Explanation>,
    /// In place of the trial's.
    pub(super) requirement: Option<Requirement>,
    pub(super) alias: Option<Alias>,
    /// The elements of a row are always adjacent.
    pub is_table: bool,
    /// Its last two dimensions change places in memory.
    pub(super) is_transposed: bool,
    /// Its values are rows of the trial's tables.
    pub(super) holds_row_numbers: bool,
    /// Each of its entries holds a bit for each of eight channels.
    pub(super) is_packed: bool,
}

/// Where an operand lies with `Placement::InPlace`.
#[derive(Clone, Copy)]
pub struct Alias {
    /// An earlier operand.
    pub inside: &'static str,
    pub first_element: usize,
}

/// Where an operand lies among a call's buffers.
#[derive(Clone)]
pub struct View {
    pub buffer: usize,
    pub layout: Layout,
}

impl Trial {
    pub fn new(op: &'static str) -> Self {
        Self { op, requirement: Requirement::Values, values: Vec::new(), operands: Vec::new(), bad_index: None }
    }

    pub fn citing(mut self, requirement: Requirement) -> Self {
        self.requirement = requirement;
        self
    }

    pub fn out_of_range(mut self) -> Self {
        self.bad_index = Some(BadIndex::ChangesNoWeight);
        self.citing(Requirement::BadIndex)
    }

    /// As `out_of_range`, for a call whose outputs are right all the same.
    pub fn out_of_range_with_results(mut self) -> Self {
        self.bad_index = Some(BadIndex::StillGivesResults);
        self.citing(Requirement::IndexRange)
    }

    /// Adds any argument that is no tensor.
    pub fn value(&mut self, name: &'static str, value: Value) {
        self.values.push((name, value));
    }

    pub fn integer(&mut self, name: &'static str, integer: i64) {
        self.values.push((name, Value::Integer(integer)));
    }

    pub fn real(&mut self, name: &'static str, real: f64) {
        self.values.push((name, Value::Real(real)));
    }

    pub fn integers(&mut self, name: &'static str, integers: impl IntoIterator<Item = usize>) {
        self.values.push((name, Value::Integers(integers.into_iter().map(|integer| integer as i64).collect())));
    }

    /// Adds a tensor that the call reads. Repeating a name makes a list.
    pub fn input(&mut self, name: &'static str, array: &Array) -> &mut Operand {
        self.raw_input(name, array.into())
    }

    pub fn raw_input(&mut self, name: &'static str, array: RawArray) -> &mut Operand {
        let operand = self.operand(name, array.dtype, &array.shape);
        operand.before = Some(array.bits);
        operand
    }

    pub fn optional_input(&mut self, name: &'static str, array: &Option<Array>) {
        if let Some(array) = array {
            self.input(name, array);
        }
    }

    /// Adds a tensor that the call writes whole, with its right values in row-major order.
    pub fn output(
        &mut self,
        name: &'static str,
        dtype: DType,
        shape: &[i64],
        expected: impl IntoIterator<Item = impl Into<Allowed>>,
    ) -> &mut Operand {
        self.operand(name, dtype, shape).becomes(expected)
    }

    pub fn operands_mut(&mut self) -> &mut [Operand] {
        &mut self.operands
    }

    fn operand(&mut self, name: &'static str, dtype: DType, shape: &[i64]) -> &mut Operand {
        let mut earlier_items = 0;
        for operand in self.operands.iter_mut().filter(|operand| operand.name == name) {
            operand.item = Some(earlier_items);
            earlier_items += 1;
        }
        self.operands.push(Operand {
            name,
            item: if earlier_items > 0 { Some(earlier_items) } else { None },
            dtype,
            shape: shape.to_vec(),
            before: None,
            after: None,
            explanation: None,
            requirement: None,
            alias: None,
            is_table: false,
            is_transposed: false,
            holds_row_numbers: false,
            is_packed: false,
        });
        self.operands.last_mut().expect("one was just added")
    }

    /// Fills in the call's slots, with one view for each operand.
    pub(super) fn prepare(
        &self,
        op: &Op,
        group: Option<&Group>,
        views: &[View],
        buffers: &[Arc<Buffer>],
    ) -> Result<Call> {
        let mut values = self.values.clone();
        values.extend(group.map(|group| ("group", Value::Group(group.clone()))));
        for (operand, view) in self.operands.iter().zip(views) {
            let argument = operand.argument(op);
            if argument.is_new {
                continue;
            }
            let tensor = Tensor::new(buffers[view.buffer].clone(), view.layout.clone())?;
            if argument.value_type == OPDOCK_TYPE_TENSOR {
                values.push((operand.name, Value::Tensor(tensor)));
            } else if let Some((_, Value::Tensors(list))) = values.iter_mut().find(|(name, _)| *name == operand.name) {
                list.push(tensor);
            } else {
                values.push((operand.name, Value::Tensors(vec![tensor])));
            }
        }
        op.prepare(&values)
    }
}

impl Operand {
    /// Gives an operand its right values after the call. An input then counts as read and written.
    pub fn becomes(&mut self, expected: impl IntoIterator<Item = impl Into<Allowed>>) -> &mut Self {
        let expected = Vec::from_iter(expected.into_iter().map(Into::into));
        assert_eq!(expected.len(), self.element_count(), "{}", self.name);
        self.after = Some(expected);
        self
    }

    pub fn citing(&mut self, requirement: Requirement) -> &mut Self {
        self.requirement = Some(requirement);
        self
    }

    /// Lets `Placement::InPlace` put it inside an earlier operand.
    pub fn may_alias(&mut self, inside: &'static str, first_element: usize) -> &mut Self {
        self.alias = Some(Alias { inside, first_element });
        self
    }

    /// Adds to the message about a wrong element, given its row-major position.
    pub fn explained_by(&mut self, explanation: impl Fn(usize) -> String + Send + Sync + 'static) -> &mut Self {
        self.explanation = Some(Box::new(explanation));
        self
    }

    /// Makes its last two dimensions change places in memory.
    pub fn transposed(&mut self) -> &mut Self {
        self.is_transposed = true;
        self
    }

    pub fn table(&mut self) -> &mut Self {
        self.is_table = true;
        self
    }

    pub fn row_numbers(&mut self) -> &mut Self {
        self.holds_row_numbers = true;
        self
    }

    pub fn packed(&mut self) -> &mut Self {
        self.is_packed = true;
        self
    }

    pub fn element_count(&self) -> usize {
        self.shape.iter().product::<i64>() as usize
    }

    pub(super) fn argument<'a>(&self, op: &'a Op) -> &'a Argument {
        op.arguments.iter().find(|argument| argument.name == self.name).expect("a trial names its operator's arguments")
    }

    /// Where its memory is allocated, for a call on `stream`.
    pub(super) fn context(&self, op: &Op, stream: &Context) -> Result<Context> {
        if self.argument(op).is_on_host { Context::host() } else { Ok(stream.clone()) }
    }

    /// Whether it is an input that a stride of 0 could stand for.
    pub(super) fn repeats_along_first_dimension(&self) -> bool {
        let rows = self.shape.first().copied().unwrap_or(0) as usize;
        let Some(values) = &self.before else { return false };
        if self.after.is_some() || rows < 2 {
            return false;
        }
        let row_length = values.len() / rows;
        values[row_length..] == values[..values.len() - row_length]
    }

    /// Such as `output` or `weights[1]`.
    pub(super) fn label(&self) -> String {
        match self.item {
            Some(item) => format!("{}[{item}]", self.name),
            None => self.name.into(),
        }
    }

    /// Such as `output[1, 0, 3]`, for a row-major position.
    pub(super) fn element_label(&self, flat: usize) -> String {
        let mut index = vec![0; self.shape.len()];
        let mut rest = flat as i64;
        for (coordinate, size) in index.iter_mut().zip(&self.shape).rev() {
            *coordinate = rest % size;
            rest /= size;
        }
        format!("{}{index:?}", self.label())
    }
}
