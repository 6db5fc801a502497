//! An operator: its schema, and the kernels published for it. Operators and kernels are never freed.

use super::switches::{Switch, SwitchSet};
use crate::ffi::{Tag, User, c_text};
use crate::runtime::{Kind, MAX_KINDS};
use crate::schema::{Schema, Slots, Type, args_size};
use opdock_sdk::Abilities;
use opdock_sdk::abi::*;
use std::ffi::{CString, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::time::Instant;

pub type KernelFn = unsafe extern "C" fn(*mut c_void, *const opdock_call, *const c_void) -> opdock_status;

/// A kernel, a composite or a validator.
pub struct Kernel {
    pub run: KernelFn,
    pub user: User,
    /// The table that its adapter was given.
    pub host: &'static opdock_host,
    /// The size of the arguments it knows.
    pub args_size: u64,
    pub adapter: CString,
    /// Which programs it can be given, if its operator takes one.
    pub abilities: Abilities,
    /// Whether it is a composite that serves only devices with the five primitives.
    pub needs_primitives: bool,
    /// The validator that was registered before this one.
    pub next: Option<&'static Kernel>,
}

impl Kernel {
    pub fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::fn_addr_eq(self.run, other.run) && self.user.get() == other.user.get()
    }
}

#[derive(Default)]
pub struct KernelSlot(AtomicPtr<Kernel>);

impl KernelSlot {
    #[inline]
    pub fn get(&self) -> Option<&'static Kernel> {
        // SAFETY: `publish` stores only permanent kernels.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub fn publish(&self, kernel: &'static Kernel) {
        self.0.store(std::ptr::from_ref(kernel).cast_mut(), Ordering::Release);
    }
}

impl Clone for KernelSlot {
    fn clone(&self) -> Self {
        Self(AtomicPtr::new(self.0.load(Ordering::Acquire)))
    }
}

/// The calls of one operator on one kind of device that took a slow path.
#[derive(Default)]
pub struct Counters {
    pub declined: AtomicU64,
    pub composite: AtomicU64,
    pub fallback: AtomicU64,
    pub fallback_nanoseconds: AtomicU64,
    pub warned: AtomicBool,
    pub compared: AtomicU64,
    pub mismatched: AtomicU64,
    pub warned_uncompared: AtomicBool,
}

impl Counters {
    /// Counts a call that has run on the host, or through it, since `start`.
    pub fn count_fallback(&self, start: Instant) {
        self.fallback.fetch_add(1, Ordering::Relaxed);
        self.fallback_nanoseconds.fetch_add(start.elapsed().as_nanos() as u64, Ordering::Relaxed);
    }
}

/// The operators whose calls the library simplifies, and from which composites are built.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Primitive {
    Map,
    MapReduce,
    Matmul,
    Gather,
    Scatter,
}

/// The operator of each primitive, to be found without a lock.
static PRIMITIVES: [OnceLock<&'static Op>; 5] = [const { OnceLock::new() }; 5];

impl Primitive {
    pub(super) fn named(name: &str) -> Option<Self> {
        match name {
            "map" => Some(Self::Map),
            "map_reduce" => Some(Self::MapReduce),
            "matmul" => Some(Self::Matmul),
            "gather" => Some(Self::Gather),
            "scatter" => Some(Self::Scatter),
            _ => None,
        }
    }

    /// Panics before the library has started.
    pub fn op(self) -> &'static Op {
        PRIMITIVES[self as usize].get().expect("the library defines the primitives as it starts")
    }

    pub fn remember(self, op: &'static Op) {
        PRIMITIVES[self as usize].get_or_init(|| op);
    }
}

/// Whether devices of this kind run all five primitives themselves.
pub fn has_primitives(kind: Kind) -> bool {
    PRIMITIVES.iter().all(|op| op.get().is_some_and(|op| op.native_kernel(kind).is_some()))
}

#[repr(C)]
pub struct Op {
    tag: Tag,
    pub switches: SwitchSet,
    /// The size of all its arguments.
    pub args_size: u64,
    /// The `args_size` of a kernel that the fast path may call. It is 0 with a group, and for a primitive.
    pub direct_args_size: u64,
    pub slots: Slots,
    /// The last that was registered.
    pub validator: KernelSlot,
    /// The index of its group argument.
    pub group: Option<usize>,
    pub primitive: Option<Primitive>,
    pub schema: Schema,
    pub c_name: CString,
    pub c_schema: CString,
    pub composite: KernelSlot,
    /// Its definition with fewer arguments, whose handle stays valid.
    earlier: Option<&'static Op>,
    kernels: [KernelSlot; MAX_KINDS],
    counters: [Counters; MAX_KINDS],
}

crate::ffi::handle_type!(Op: opdock_op);

impl Op {
    pub fn new(schema: Schema, earlier: Option<&'static Op>) -> Self {
        let inherit = |slot: Option<&KernelSlot>| slot.cloned().unwrap_or_default();
        let group = schema.arguments.iter().position(|argument| argument.type_ == Type::Group);
        let args_size = args_size(schema.arguments.len());
        let primitive = Primitive::named(&schema.name);
        Self {
            tag: Tag::Op,
            switches: SwitchSet::default(),
            args_size,
            direct_args_size: if group.is_some() || primitive.is_some() { 0 } else { args_size },
            slots: Slots::new(&schema),
            validator: inherit(earlier.map(|op| &op.validator)),
            group,
            primitive,
            c_name: c_text(&schema.name),
            c_schema: c_text(&schema.text),
            schema,
            composite: inherit(earlier.map(|op| &op.composite)),
            earlier,
            kernels: std::array::from_fn(|kind| inherit(earlier.map(|op| &op.kernels[kind]))),
            counters: Default::default(),
        }
    }

    pub fn name(&self) -> &str {
        &self.schema.name
    }

    /// This definition, and then each shorter one.
    pub fn versions(&self) -> impl Iterator<Item = &Op> {
        std::iter::successors(Some(self), |op| op.earlier)
    }

    #[inline]
    pub fn kernel(&self, kind: Kind) -> &KernelSlot {
        &self.kernels[kind.index()]
    }

    /// The device's own kernel, unless fallback is forced.
    #[inline(always)]
    pub fn native_kernel(&self, kind: Kind) -> Option<&'static Kernel> {
        if self.switches.has(Switch::ForceFallback) && kind != Kind::CPU {
            return None;
        }
        self.kernel(kind).get()
    }

    /// The composite, if it serves devices of this kind. Forcing fallback passes over one that is made of primitives.
    pub fn composite_for(&self, kind: Kind) -> Option<&'static Kernel> {
        let composite = self.composite.get()?;
        let may_use_primitives = || has_primitives(kind) && !self.switches.has(Switch::ForceFallback);
        (!composite.needs_primitives || may_use_primitives()).then_some(composite)
    }

    pub fn counters(&self, kind: Kind) -> &Counters {
        &self.counters[kind.index()]
    }

    /// Whether any call, on any device, has been compared with the host.
    pub fn was_compared(&self) -> bool {
        self.counters.iter().any(|counters| counters.compared.load(Ordering::Relaxed) > 0)
    }
}
