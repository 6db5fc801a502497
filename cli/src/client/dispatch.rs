//! Calls an operator, with arguments that are matched to its schema by name.

use super::context::Context;
use super::ffi::{Result, output, to_result};
use super::group::Group;
use super::op::Op;
use super::scratch::Scratch;
use super::tensor::Tensor;
use opdock::capi::*;
use opdock_sdk::abi::*;
use opdock_sdk::{DType, Error, Reduction, catch_panic, ensure};
use std::any::Any;
use std::ffi::c_void;

/// One argument.
#[derive(Clone)]
pub enum Value {
    Integer(i64),
    Real(f64),
    Tensor(Tensor),
    Tensors(Vec<Tensor>),
    Integers(Vec<i64>),
    Reals(Vec<f64>),
    Group(Group),
    Program(Vec<opdock_instruction>),
}

impl Value {
    /// An `OPDOCK_TYPE_*` value.
    fn value_type(&self) -> i32 {
        match self {
            Self::Integer(_) => OPDOCK_TYPE_I64,
            Self::Real(_) => OPDOCK_TYPE_F64,
            Self::Tensor(_) => OPDOCK_TYPE_TENSOR,
            Self::Tensors(_) => OPDOCK_TYPE_TENSOR_LIST,
            Self::Integers(_) => OPDOCK_TYPE_I64_LIST,
            Self::Reals(_) => OPDOCK_TYPE_F64_LIST,
            Self::Group(_) => OPDOCK_TYPE_GROUP,
            Self::Program(_) => OPDOCK_TYPE_PROGRAM,
        }
    }
}

impl From<&Tensor> for Value {
    fn from(tensor: &Tensor) -> Self {
        Self::Tensor(tensor.clone())
    }
}

/// A call whose slots are filled in, to be run any number of times.
pub struct Call {
    op: *const opdock_op,
    /// The size, and then the slots.
    words: Vec<u64>,
    group: Option<Group>,
    /// What the slots point to.
    kept: Vec<Box<dyn Any>>,
}

// SAFETY: the operator is permanent, and `kept` holds only tensors, integers and descriptors that point to those.
unsafe impl Send for Call {}

/// What a call made for a `new tensor` argument.
pub struct NewTensor {
    /// The argument's index.
    pub argument: usize,
    pub tensor: Tensor,
    descriptor: Box<opdock_tensor>,
}

// SAFETY: the descriptor points into `tensor`, and is never changed.
unsafe impl Send for NewTensor {}

/// The `user` of a running call's context.
struct Callbacks<'a> {
    context: &'a Context,
    new_tensors: Vec<NewTensor>,
    scratch: Option<&'a mut Scratch>,
}

impl Op {
    /// Arguments that are left out are absent, or 0.
    pub fn prepare(&self, values: &[(impl AsRef<str>, Value)]) -> Result<Call> {
        let mut words = vec![0; 1 + self.arguments.len()];
        words[0] = size_of_val(&words[..]) as u64;
        let mut call = Call { op: self.handle, words, group: None, kept: Vec::new() };
        for (name, value) in values {
            let name = name.as_ref();
            let Some(index) = self.arguments.iter().position(|argument| argument.name == name) else {
                return Err(Error::invalid(format!("{} has no argument '{name}'", self.schema)));
            };
            let fits = value.value_type() == self.arguments[index].value_type;
            ensure!(fits, "argument '{name}' has another type in {}", self.schema);
            call.words[1 + index] = call.slot(value.clone())?;
        }
        Ok(call)
    }

    /// Queues one call.
    pub fn dispatch(&self, context: &Context, values: &[(impl AsRef<str>, Value)]) -> Result<Vec<NewTensor>> {
        self.prepare(values)?.run(context)
    }
}

impl Call {
    /// Queues the call, with scratch memory from the device's own allocator.
    pub fn run(&self, context: &Context) -> Result<Vec<NewTensor>> {
        self.run_with_scratch(context, None)
    }

    pub fn run_with_scratch(&self, context: &Context, scratch: Option<&mut Scratch>) -> Result<Vec<NewTensor>> {
        let mut raw = context.raw();
        raw.output_allocate = Some(allocate_output);
        if scratch.is_some() {
            raw.scratch_allocate = Some(allocate_scratch);
            raw.scratch_free = Some(free_scratch);
        }
        let mut callbacks = Callbacks { context, new_tensors: Vec::new(), scratch };
        raw.user = (&raw mut callbacks).cast();
        let _only_call = self.group.as_ref().map(Group::lock);
        // SAFETY: each slot has its argument's type, and every tensor lies inside memory that `self` keeps.
        to_result(unsafe { opdock_dispatch(self.op, &raw, self.words.as_ptr().cast()) })?;
        Ok(callbacks.new_tensors)
    }

    fn slot(&mut self, value: Value) -> Result<u64> {
        Ok(match value {
            Value::Integer(integer) => integer as u64,
            Value::Real(real) => real.to_bits(),
            Value::Tensor(tensor) => self.tensor(tensor),
            Value::Tensors(tensors) => {
                let items = Vec::from_iter(tensors.into_iter().map(|tensor| self.tensor(tensor)));
                self.list(items)
            }
            Value::Integers(items) => self.list(items),
            Value::Group(group) => self.group.insert(group).raw() as u64,
            Value::Reals(items) => self.list(items),
            Value::Program(instructions) => {
                let count = instructions.len() as i64;
                // SAFETY: there are that many instructions, and the call writes the handle.
                unsafe { output(|out| opdock_program_create(instructions.as_ptr(), count, out)) }? as u64
            }
        })
    }

    fn tensor(&mut self, tensor: Tensor) -> u64 {
        let slot = self.keep(vec![tensor.raw()]);
        self.kept.push(Box::new(tensor));
        slot
    }

    fn list<T: 'static>(&mut self, items: Vec<T>) -> u64 {
        let count = items.len() as i64;
        let items = self.keep(items) as *const c_void;
        self.keep(vec![opdock_list { struct_size: size_of::<opdock_list>() as u64, count, items }])
    }

    /// Gives the address of the items, which do not move with their vector.
    fn keep<T: 'static>(&mut self, items: Vec<T>) -> u64 {
        let address = items.as_ptr() as u64;
        self.kept.push(Box::new(items));
        address
    }
}

impl Group {
    /// The greatest of all ranks' values, exchanged on the host.
    pub fn maximum(&self, value: f64) -> Result<f64> {
        let host = Context::host()?;
        let data = Tensor::of_values(&host, DType::F64, &[1], &[value])?;
        let values = [
            ("group", Value::Group(self.clone())),
            ("input", Value::from(&data)),
            ("output", Value::from(&data)),
            ("reduction", Value::Integer(Reduction::Max as i64)),
        ];
        Op::find("all_reduce")?.dispatch(&host, &values)?;
        Ok(data.values()?[0])
    }

    pub fn barrier(&self, context: &Context) -> Result {
        Op::find("barrier")?.dispatch(context, &[("group", Value::Group(self.clone()))]).map(drop)
    }
}

/// Runs the body of one of a context's callbacks.
///
/// # Safety
/// `user` is the `Callbacks` of the call that is running on this thread.
unsafe fn callback(user: *mut c_void, body: impl FnOnce(&mut Callbacks) -> Result) -> opdock_status {
    // SAFETY: nothing else uses the `Callbacks` until the call returns.
    match catch_panic(|| body(unsafe { &mut *user.cast() })) {
        Ok(()) => OPDOCK_OK,
        // SAFETY: the message is C text.
        Err(error) => unsafe { opdock_fail(error.status(), error.c_message().as_ptr()) },
    }
}

unsafe extern "C" fn allocate_output(
    user: *mut c_void,
    argument: i64,
    dtype: opdock_dtype,
    ndim: i32,
    shape: *const i64,
    out: *mut *const opdock_tensor,
) -> opdock_status {
    // SAFETY: the library passes the context's `user`, `ndim` sizes, and a writable `out`.
    unsafe {
        let shape = if ndim == 0 { &[] } else { std::slice::from_raw_parts(shape, ndim as usize) };
        callback(user, |callbacks| {
            let tensor = Tensor::empty(callbacks.context, dtype.into(), shape)?;
            let made = NewTensor { argument: argument as usize, descriptor: Box::new(tensor.raw()), tensor };
            out.write(&raw const *made.descriptor);
            callbacks.new_tensors.push(made);
            Ok(())
        })
    }
}

unsafe extern "C" fn allocate_scratch(
    user: *mut c_void,
    bytes: u64,
    alignment: u64,
    out: *mut *mut c_void,
) -> opdock_status {
    // SAFETY: the library passes the context's `user`, and a writable `out`.
    unsafe {
        callback(user, |callbacks| {
            out.write(callbacks.scratch().allocate(bytes as usize, alignment)?);
            Ok(())
        })
    }
}

unsafe extern "C" fn free_scratch(user: *mut c_void, base: *mut c_void) -> opdock_status {
    // SAFETY: the library passes the context's `user`.
    unsafe { callback(user, |callbacks| callbacks.scratch().free(base)) }
}

impl Callbacks<'_> {
    fn scratch(&mut self) -> &mut Scratch {
        self.scratch.as_mut().expect("only a call with an allocator has scratch callbacks")
    }
}
