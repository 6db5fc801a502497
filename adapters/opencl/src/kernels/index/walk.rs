//! The loops over a call's values, and the kernels that run them. This is the host's side of kernels/index.cl.

use crate::kernels::grid::item_for_each;
use crate::kernels::source::{Source, instruction_name, type_name};
use crate::kernels::target::{Target, first_element};
use crate::runtime::{Argument, Grid, Kernel, Key};
use crate::settings::Style;
use opdock_sdk::abi::OPDOCK_MAX_DIMS;
use opdock_sdk::compose::Combine;
use opdock_sdk::ops::{OPDOCK_INDEX_FROM_END, OPDOCK_INDEX_SKIP};
use opdock_sdk::program::Element;
use opdock_sdk::{DType, Error, Native, Result, Tensor};

/// The fields of the kernel's `Walk` before its arrays.
const PLAN_WORDS: usize = 9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Read,
    Write,
    Combine(Combine),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    /// The whole of a call.
    Walk,
    /// These two come before and after a sort.
    Locate,
    ApplySorted,
}

#[derive(Clone, Copy)]
pub enum Workers {
    /// A CPU's: how many take spans, and how many take windows.
    Threads { spans: u64, windows: u64 },
    /// A GPU's, as far as the grid allows. The kernels loop over the rest.
    Items(u64),
}

#[derive(Clone, Copy)]
pub struct Indexing<'a> {
    pub target: Target<'a>,
    pub action: Action,
    pub table: &'a Tensor,
    pub values: &'a Tensor,
    pub indices: &'a [&'a Tensor],
    pub flags: i64,
}

/// See `Walk` in the kernel.
pub struct Walk<'a> {
    /// The values' dimensions to loop over, the outermost first.
    pub order: &'a [usize],
    /// The positions to visit, in row-major order over those.
    pub positions: std::ops::Range<u64>,
    /// How many consecutive ones a work item takes.
    pub span: u64,
    /// How much of the last dimension it takes.
    pub window: u64,
    /// The dimension that `Stage::ApplySorted` has work items for, if it is not in `order`.
    pub run_dim: Option<usize>,
}

impl Indexing<'_> {
    pub fn size(&self, dim: usize) -> u64 {
        self.values.shape()[dim] as u64
    }

    /// The table's strides in the values' dimensions.
    fn table_steps(&self) -> &[i64] {
        &self.table.strides()[self.indices.len()..]
    }

    /// As many dimensions as a call can have, if they fit the kernel's arguments.
    fn most_dims(&self) -> usize {
        let indices = self.indices.len();
        // The table and the values are operands too.
        let operands = indices + 2;
        let buffers = (operands + 1).max(4);
        let fixed = buffers + PLAN_WORDS + 2 * indices + operands + 1;
        let fitting = (self.target.properties.argument_bytes / 8).saturating_sub(fixed) / (1 + operands);
        fitting.min(OPDOCK_MAX_DIMS as usize - indices)
    }

    /// Declines what the device cannot do.
    pub fn check(&self) -> Result {
        let combines = matches!(self.action, Action::Combine(_));
        self.target.check_f64(combines && self.table.dtype() == DType::F64)?;
        let (ndim, most) = (self.values.shape().len(), self.most_dims());
        if ndim > most {
            let count = self.indices.len();
            return Err(Error::unsupported(format!("with {count} indices it takes {most} dimensions, not {ndim}")));
        }
        Ok(())
    }

    /// Launches one stage. `buffers` are the kernel's arguments before its indices.
    ///
    /// # Safety
    /// They suit the stage, the walk is over the values' shape, and no two work items combine into one place.
    pub unsafe fn launch(&self, stage: Stage, buffers: &[Native], walk: &Walk, workers: Workers) -> Result {
        let kernel = self.kernel(stage)?;
        let words = self.words(walk);
        let grid = match workers {
            Workers::Threads { spans, windows } => Grid { groups: [spans, windows], group: 1 },
            Workers::Items(items) => item_for_each(self.target.properties, kernel, items),
        };
        let buffers = buffers.iter().map(|&buffer| Argument::Buffer(buffer));
        let queue = self.target.queue;
        if stage == Stage::ApplySorted {
            // SAFETY: the caller's promise. The places were checked as they were found.
            return unsafe { kernel.launch(queue, buffers.chain([Argument::Words(&words)]), grid) };
        }
        let buffers = buffers.chain(self.indices.iter().map(|index| Argument::Buffer(index.start().base)));
        // SAFETY: the caller's promise. The kernel checks each index, and uses `fault` only if it reports.
        let launch = |fault| unsafe {
            kernel.launch(queue, buffers.chain([Argument::Buffer(fault), Argument::Words(&words)]), grid)
        };
        if self.flags & OPDOCK_INDEX_SKIP != 0 {
            return launch(std::ptr::null_mut());
        }
        self.target.chip.faults.watch(queue, |fault| launch(fault.raw()))
    }

    /// The kernel's `Walk`.
    fn words(&self, walk: &Walk) -> Vec<i64> {
        let count = self.indices.len();
        let mut words = [walk.positions.start, walk.positions.end, walk.span, walk.window].map(|it| it as i64).to_vec();
        words.extend(match walk.run_dim {
            Some(dim) => [self.values.shape()[dim], self.table_steps()[dim], self.values.strides()[dim]],
            None => [1, 0, 0],
        });
        words.extend([self.flags & OPDOCK_INDEX_FROM_END, !self.flags & OPDOCK_INDEX_SKIP]);
        words.extend(&self.table.shape()[..count]);
        words.extend(&self.table.strides()[..count]);
        words.extend([self.table, self.values].iter().chain(self.indices).map(|tensor| first_element(tensor)));
        words.push(walk.order.len() as i64);
        let end = words.len() + self.most_dims() * (3 + count);
        for &dim in walk.order.iter().rev() {
            words.extend([self.values.shape()[dim], self.table_steps()[dim], self.values.strides()[dim]]);
            words.extend(self.indices.iter().map(|index| index.strides()[dim]));
        }
        words.resize(end, 0);
        words
    }

    /// The type to compile for. A copy needs only its size.
    fn element(&self) -> Element {
        match (self.action, self.table.element_size()) {
            (Action::Combine(_), _) => Element::of(self.table),
            (_, 1) => Element::U8,
            (_, 2) => Element::I16,
            (_, 4) => Element::I32,
            _ => Element::I64,
        }
    }

    fn kernel(&self, stage: Stage) -> Result<&'static Kernel> {
        let (name, macro_name) = match (stage, self.action) {
            (Stage::Walk, Action::Read) => ("gather", "WALK"),
            (Stage::Walk, Action::Write | Action::Combine(_)) => ("scatter", "WALK"),
            (Stage::Locate, _) => ("locate", "LOCATE"),
            (Stage::ApplySorted, _) => ("apply_sorted", "APPLY_SORTED"),
        };
        // A leading 1, and then a bit for each index that is i64.
        let index_types = self.indices.iter().fold(1, |bits, index| bits << 1 | u64::from(index.element_size() == 8));
        let reduction = match self.action {
            Action::Read | Action::Write => 0,
            Action::Combine(combine) => combine as u64,
        };
        let operation = if stage == Stage::Locate { 0 } else { reduction << 8 | self.element() as u64 };
        self.target.chip.kernels.get(Key { name, variant: [index_types, operation] }, || {
            let mut source = Source::new(&self.target, 1)?;
            source.define("KERNEL", name);
            source.define(macro_name, 1);
            self.define_indices(&mut source);
            self.define_action(&mut source);
            source.append(include_str!("../../../kernels/faults.cl"));
            source.append(include_str!("../../../kernels/index.cl"));
            Ok(source.into_text())
        })
    }

    fn define_indices(&self, source: &mut Source) {
        let numbers = 0..self.indices.len();
        let item = |number: usize| type_name(Element::of(self.indices[number]));
        source.define("INDICES", numbers.len());
        source.define("DIMS", self.most_dims());
        source.define("UNROLLS_DIMS", u8::from(self.target.properties.style == Style::Gpu));
        let buffers = numbers.clone().map(|number| format!("__global const uchar *index{number}, "));
        source.define("INDEX_BUFFERS", String::from_iter(buffers));
        source.define("EACH_INDEX(F)", String::from_iter(numbers.map(|it| format!("F({it}, ITEM_{}) ", item(it)))));
    }

    fn define_action(&self, source: &mut Source) {
        let element = type_name(self.element());
        let number = self.element().widened();
        source.define("TYPE", &element);
        source.define("COMBINES", u8::from(matches!(self.action, Action::Combine(_))));
        source.define("MISS(v)", if self.action == Action::Read { "v = 0" } else { "(void)0" });
        let apply = match self.action {
            Action::Read => "v = t".to_owned(),
            Action::Write => "t = v".to_owned(),
            Action::Combine(combine) => {
                let operation = format!("OPDOCK_{}_{}", instruction_name(combine, number), type_name(number));
                format!(
                    "t = OPDOCK_NARROW_{element}({operation}(OPDOCK_WIDEN_{element}(t), OPDOCK_WIDEN_{element}(v)))"
                )
            }
        };
        source.define("APPLY(t, v)", apply);
    }
}
