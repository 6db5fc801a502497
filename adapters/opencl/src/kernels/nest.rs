//! A program's call as a nest of loops, and its launch. This is the host's side of kernels/nest.cl.

use super::grid::{Attempt, slices};
use super::source::{LANES, Source};
use super::target::{Target, first_element};
use crate::driver::Buffer;
use crate::runtime::{Argument, Grid, Key};
use crate::settings::Style;
use opdock_sdk::abi::*;
use opdock_sdk::ops::opdock_map_args;
use opdock_sdk::program::Program;
use opdock_sdk::{DType, List, Native, Result, Tensor};

const MAX_DIMS: usize = OPDOCK_MAX_DIMS as usize;
/// Nearly every call has no more, so that one kernel serves them all.
const MOST_DIMS_BY_VALUE: usize = 8;
/// The fields of the kernel's `Nest` before its arrays.
const NEST_WORDS: usize = 2;

/// A tensor or a counter.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    /// NULL for a counter.
    pub buffer: Native,
    pub start: i64,
    pub steps: &'a [i64],
}

impl<'a> Operand<'a> {
    fn of(tensor: &'a Tensor) -> Self {
        Self { buffer: tensor.start().base, start: first_element(tensor), steps: tensor.strides() }
    }
}

pub struct Nest<'a> {
    pub program: &'a Program,
    pub shape: &'a [i64],
    /// The inputs, the outputs and then the counters.
    pub operands: Vec<Operand<'a>>,
    /// The program's own, and any that the operator adds.
    pub output_count: usize,
    pub integers: &'a [i64],
    pub reals: &'a [f64],
}

/// The nest's dimensions in the kernel's order. One that the shape does not have has a size of 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct Order {
    dims: [u8; MAX_DIMS],
    len: usize,
}

impl Order {
    pub const ABSENT: usize = MAX_DIMS;

    /// `first` and `second`, and then the others of `rest`.
    pub fn new(first: usize, second: usize, rest: impl Iterator<Item = usize>) -> Self {
        let mut order = Self::default();
        for dim in [first, second].into_iter().chain(rest.filter(|&dim| dim != first && dim != second)) {
            order.dims[order.len] = dim as u8;
            order.len += 1;
        }
        order
    }

    /// Appends `values` in this order, with `absent` after them up to `capacity`.
    fn append(&self, words: &mut Vec<i64>, values: &[i64], absent: i64, capacity: usize) {
        let end = words.len() + capacity;
        words.extend(self.dims[..self.len].iter().map(|&dim| values.get(usize::from(dim)).copied().unwrap_or(absent)));
        words.resize(end, absent);
    }
}

/// What `map` or `map_reduce` has chosen for a nest.
pub struct Launch<'a> {
    pub kernel: &'static str,
    /// All that the kernel's source depends on besides the program, in 32 bits.
    pub variant: u32,
    pub order: Order,
    /// The fields of the kernel's `Parameters` before its `Nest`.
    pub plan: &'a [u64],
    pub groups: [u64; 2],
    /// The work items of each.
    pub group: usize,
}

impl<'a> Nest<'a> {
    pub fn new(args: &opdock_map_args<'a>, shape: &'a [i64], added_output: Option<&'a Tensor>) -> Self {
        let counters = args.counters.map_or(&[][..], List::items).chunks(1 + shape.len());
        let mut operands = Vec::with_capacity(args.inputs.len() + args.outputs.len() + 1 + counters.len());
        operands.extend(args.inputs.items().iter().chain(args.outputs.tensors()).map(|tensor| Operand::of(tensor)));
        operands.extend(added_output.map(Operand::of));
        let output_count = operands.len() - args.inputs.len();
        operands.extend(counters.map(|it| Operand { buffer: std::ptr::null_mut(), start: it[0], steps: &it[1..] }));
        let (integers, reals) = (args.integers.map_or(&[][..], List::items), args.reals.map_or(&[][..], List::items));
        Self { program: args.program, shape, operands, output_count, integers, reals }
    }

    pub fn inputs(&self) -> &[Operand<'a>] {
        &self.operands[..self.program.loads().len()]
    }

    pub fn tensors(&self) -> &[Operand<'a>] {
        &self.operands[..self.inputs().len() + self.output_count]
    }

    pub fn outputs(&self) -> &[Operand<'a>] {
        &self.tensors()[self.inputs().len()..]
    }

    pub fn size(&self, dim: usize) -> u64 {
        self.shape.get(dim).map_or(1, |&size| size as u64)
    }

    pub fn count(&self, dims: std::ops::Range<usize>) -> u64 {
        self.shape[dims].iter().product::<i64>() as u64
    }

    /// Roughly the whole work, in loads and stores of one element.
    pub fn work(&self) -> u64 {
        let each = self.tensors().len() + self.program.raw_instructions().len() / 4;
        self.count(0..self.shape.len()).saturating_mul(each as u64)
    }

    /// Roughly the cycles that a CPU takes for an element, if lanes lie in `dim` and each row costs `row_cost` more.
    pub fn cost_along(&self, dim: usize, tensors: &[Operand], row_cost: f32) -> f32 {
        let size = self.size(dim);
        let vectors = size.div_ceil(LANES as u64) as f32;
        let short_run = if size.is_multiple_of(LANES as u64) { 0.0 } else { 6.0 };
        let access = |tensor: &Operand| match tensor.steps[dim] {
            0 => vectors,
            1 => vectors + short_run,
            _ => 4.0 * vectors + 2.0 * size as f32,
        };
        let compute = vectors * self.program.raw_instructions().len() as f32;
        (row_cost + compute + tensors.iter().map(access).sum::<f32>()) / size as f32
    }

    /// How many dimensions fit in the kernel's arguments, beside a plan of `plan_words`.
    fn dims_by_value(&self, plan_words: usize, argument_bytes: usize) -> usize {
        let fixed = self.tensors().len() + plan_words + NEST_WORDS + self.operands.len() + self.scalar_words();
        ((argument_bytes / 8).saturating_sub(fixed) / (1 + self.operands.len())).min(MOST_DIMS_BY_VALUE)
    }

    fn scalar_words(&self) -> usize {
        self.integers.len() + self.reals.len() + 1
    }

    /// Launches a kernel over the nest. If it has not been compiled yet, `finish` appends the kernel's own text.
    ///
    /// # Safety
    /// With that plan and those groups, the kernel visits only places in the nest.
    pub unsafe fn launch(&self, target: &Target, launch: Launch, finish: impl FnOnce(&mut Source)) -> Result<Attempt> {
        let fitting = self.dims_by_value(launch.plan.len(), target.properties.argument_bytes);
        let by_value = launch.order.len <= fitting;
        let dims = if by_value { fitting } else { MAX_DIMS };
        let lanes = if target.properties.style == Style::Cpu { LANES } else { 1 };
        let group = launch.group;
        let choices = u64::from(launch.variant) << 32 | (group as u64) << 1 | u64::from(by_value);
        let variant = [self.program.id() as u64, choices];
        let kernel = target.chip.kernels.get(Key { variant, name: launch.kernel }, || {
            let mut source = self.source(target, lanes)?;
            source.define("DIMS", dims);
            source.define("BY_VALUE", u8::from(by_value));
            source.define("GROUP", group);
            source.append(include_str!("../../kernels/nest.cl"));
            finish(&mut source);
            Ok(source.into_text())
        })?;
        if let Some(refusal) = Attempt::refuse_group(kernel, group) {
            return Ok(refusal);
        }

        let mut words = self.words(&launch, dims);
        for slice in slices(target.properties, launch.groups[0], self.work()) {
            words[launch.plan.len()] = slice.start as i64;
            let in_memory = if by_value { None } else { Some(Buffer::holding(target.chip.context, &words)?) };
            let parameters = in_memory.as_ref().map_or(Argument::Words(&words), |it| Argument::Buffer(it.raw()));
            let arguments = self.tensors().iter().map(|tensor| Argument::Buffer(tensor.buffer)).chain([parameters]);
            let grid = Grid { groups: [slice.end - slice.start, launch.groups[1]], group };
            // SAFETY: every place in the nest is an element of each tensor.
            unsafe { kernel.launch(target.queue, arguments, grid) }?;
        }
        Ok(Attempt::Launched)
    }

    #[cold]
    fn source(&self, target: &Target, lanes: usize) -> Result<Source> {
        let mut source = Source::new(target, lanes)?;
        if lanes > 1 {
            source.append(include_str!("../../kernels/vector_math.cl"));
        }
        let inputs = (0..self.inputs().len()).map(|slot| format!("__global const uchar *input{slot}, "));
        let outputs = (0..self.output_count).map(|slot| format!("__global uchar *output{slot}, "));
        source.define("TENSORS", String::from_iter(inputs.chain(outputs)));
        source.define("INPUTS", self.inputs().len());
        source.define("OUTPUTS", self.output_count);
        source.define("COUNTERS", self.operands.len() - self.tensors().len());
        source.define("INTEGERS", self.integers.len());
        source.define("REALS", self.reals.len());
        source.define("PROGRAM", target.call.program_source(self.program)?);
        Ok(source)
    }

    /// The kernel's `Parameters`, with a `first_group` of 0.
    fn words(&self, launch: &Launch, dims: usize) -> Vec<i64> {
        let count = launch.plan.len() + NEST_WORDS + dims + self.operands.len() * (1 + dims) + self.scalar_words();
        let mut words = Vec::with_capacity(count);
        words.extend(launch.plan.iter().map(|&field| field as i64));
        words.extend([0, launch.order.len as i64]);
        launch.order.append(&mut words, self.shape, 1, dims);
        for operand in &self.operands {
            words.push(operand.start);
            launch.order.append(&mut words, operand.steps, 0, dims);
        }
        let first_scalar = words.len();
        words.resize(count, 0);
        if self.scalar_words() > 1 {
            self.write_scalars(&mut words[first_scalar..]);
        }
        words
    }

    /// Writes each scalar in its instruction's type. The host converts them, since the device may have no f64.
    fn write_scalars(&self, words: &mut [i64]) {
        let (integers, reals) = words.split_at_mut(self.integers.len());
        for scalar in self.program.raw_instructions().iter().filter(|it| it.opcode == OPDOCK_OPCODE_SCALAR) {
            let slot = scalar.slot as usize;
            match DType::from(scalar.dtype) {
                DType::F32 => reals[slot] = (self.reals[slot] as f32).to_bits().into(),
                DType::F64 => reals[slot] = self.reals[slot].to_bits() as i64,
                DType::Bool => integers[slot] = (self.integers[slot] != 0).into(),
                _ => integers[slot] = self.integers[slot],
            }
        }
    }
}
