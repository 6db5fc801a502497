//! A call's validated arguments, read by position.

use super::argument::{Argument, Type};
use super::parse::Schema;
use opdock_sdk::abi::*;
use opdock_sdk::program::Program;
use opdock_sdk::{List, Operator, Tensor};
use std::ffi::{CStr, c_void};

pub const MAX_ARGUMENTS: usize = OPDOCK_MAX_ARGUMENTS as usize;

/// The bytes of a size field and `arguments` slots.
pub const fn args_size(arguments: usize) -> u64 {
    8 + 8 * arguments as u64
}

/// What one slot holds.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Absent,
    I64(i64),
    F64(f64),
    Tensor(&'a Tensor),
    TensorList(&'a [&'a Tensor]),
    I64List(&'a [i64]),
    F64List(&'a [f64]),
    Scalar(&'a opdock_scalar),
    String(&'a CStr),
    Group,
    Program(&'a Program),
}

/// A size and then one slot for each argument of a schema. Having one proves that each slot is what the schema says.
#[derive(Clone, Copy)]
pub struct Args<'a> {
    schema: &'a Schema,
    words: &'a [u64],
}

impl<'a> Args<'a> {
    /// # Safety
    /// `words` has a slot for each argument. Each has passed validation, and each tensor has explicit strides.
    #[inline]
    pub unsafe fn new(schema: &'a Schema, words: &'a [u64]) -> Self {
        Self { schema, words }
    }

    /// # Safety
    /// As for `new`, and `words` outlives `'a`.
    #[inline]
    pub unsafe fn from_ptr(schema: &'a Schema, words: *const u64) -> Self {
        // SAFETY: there is a size, and a slot for each argument.
        Self { schema, words: unsafe { std::slice::from_raw_parts(words, 1 + schema.arguments.len()) } }
    }

    /// Other arguments for the same operator, which is `O`.
    pub fn with_typed<'b, O: Operator>(self, args: &'b O::Args<'_>) -> Args<'b>
    where
        'a: 'b,
    {
        self.assert_operator::<O>();
        // SAFETY: an operator's struct is the same memory as its slots, and the fields' types prove them valid.
        unsafe { Args::from_ptr(self.schema, std::ptr::from_ref(args).cast()) }
    }

    /// The arguments as the struct of their operator, which is `O`.
    pub fn typed<O: Operator>(self) -> &'a O::Args<'a> {
        self.assert_operator::<O>();
        // SAFETY: an operator's struct is the same memory as its slots.
        unsafe { &*self.as_ptr().cast() }
    }

    fn assert_operator<O: Operator>(self) {
        assert_eq!(self.schema.text, O::SCHEMA);
    }

    #[inline]
    pub fn as_ptr(self) -> *const c_void {
        self.words.as_ptr().cast()
    }

    #[inline]
    pub fn slots(self) -> &'a [u64] {
        &self.words[1..]
    }

    #[inline]
    pub fn value(self, index: usize) -> Value<'a> {
        let slot = self.slots()[index];
        // SAFETY: validation has checked every pointer against the schema's type.
        unsafe {
            match self.schema.arguments[index].type_ {
                Type::I64 => Value::I64(slot as i64),
                Type::F64 => Value::F64(f64::from_bits(slot)),
                _ if slot == 0 => Value::Absent,
                Type::Tensor => Value::Tensor(&*(slot as *const _)),
                Type::TensorList => Value::TensorList((*(slot as *const List<_>)).items()),
                Type::I64List => Value::I64List((*(slot as *const List<_>)).items()),
                Type::F64List => Value::F64List((*(slot as *const List<_>)).items()),
                Type::Scalar => Value::Scalar(&*(slot as *const _)),
                Type::String => Value::String(CStr::from_ptr(slot as *const _)),
                Type::Group => Value::Group,
                Type::Program => Value::Program(&*(slot as *const _)),
            }
        }
    }

    /// The tensors that the slot at `index` holds: none, one, or a list's.
    pub fn tensors_at(self, index: usize) -> &'a [&'a Tensor] {
        let value = self.value(index);
        if let Value::TensorList(tensors) = value {
            return tensors;
        }
        if let Value::Tensor(_) = value {
            // SAFETY: this slot is a reference to a tensor.
            return std::slice::from_ref(unsafe { &*std::ptr::from_ref(&self.slots()[index]).cast() });
        }
        &[]
    }

    /// Every tensor of the call, in schema order.
    pub fn tensors(self) -> impl Iterator<Item = (&'a Argument, &'a Tensor)> {
        let arguments = self.schema.arguments.iter().enumerate();
        arguments
            .flat_map(move |(index, argument)| self.tensors_at(index).iter().map(move |&tensor| (argument, tensor)))
    }
}

/// A size and slots, followed by zeros up to the most arguments that any operator can have.
#[derive(Clone)]
pub struct ArgsBuffer([u64; 1 + MAX_ARGUMENTS]);

impl ArgsBuffer {
    /// `slots`, extended with zeros to `size` bytes.
    pub fn new(slots: &[u64], size: u64) -> Self {
        let mut words = [0; 1 + MAX_ARGUMENTS];
        words[0] = size;
        words[1..=slots.len()].copy_from_slice(slots);
        Self(words)
    }

    pub fn words(&self) -> &[u64] {
        &self.0[..self.0[0] as usize / 8]
    }

    pub fn slots(&self) -> &[u64] {
        &self.words()[1..]
    }

    pub fn set(&mut self, index: usize, slot: u64) {
        self.0[1 + index] = slot;
    }
}

/// A list that owns its items. Both are on the heap, so the pointers to them survive a move.
struct OwnedList {
    header: Box<opdock_list>,
    _items: Vec<*const opdock_tensor>,
}

/// A copy of a call's arguments with other tensors in place of its own.
pub struct Replaced<'a> {
    schema: &'a Schema,
    buffer: ArgsBuffer,
    _lists: Vec<OwnedList>,
}

impl<'a> Replaced<'a> {
    /// # Safety
    /// `slots` has passed validation, though its tensors may lack strides. `replacements` gives a valid tensor for
    /// each of those, in schema order, and they outlive the result.
    pub unsafe fn new(
        schema: &'a Schema,
        slots: &[u64],
        mut replacements: impl Iterator<Item = *const opdock_tensor>,
    ) -> Self {
        let mut buffer = ArgsBuffer::new(slots, args_size(slots.len()));
        let mut lists = Vec::new();
        for (index, (argument, &slot)) in schema.arguments.iter().zip(slots).enumerate() {
            if slot == 0 || !argument.holds_tensors() {
                continue;
            }
            if argument.type_ == Type::Tensor {
                buffer.set(index, replacements.next().expect("each tensor has a replacement") as u64);
                continue;
            }
            // SAFETY: validation has checked that the slot points to a list.
            let count = unsafe { (*(slot as *const opdock_list)).count };
            let items = Vec::from_iter(replacements.by_ref().take(count as usize));
            let struct_size = size_of::<opdock_list>() as u64;
            let header = Box::new(opdock_list { struct_size, count, items: items.as_ptr().cast() });
            let list = lists.push_mut(OwnedList { header, _items: items });
            buffer.set(index, &raw const *list.header as u64);
        }
        Self { schema, buffer, _lists: lists }
    }

    pub fn args(&self) -> Args<'_> {
        // SAFETY: only tensors were replaced, and by valid ones.
        unsafe { Args::new(self.schema, self.buffer.words()) }
    }
}
