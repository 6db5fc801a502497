//! Collects one adapter's registrations and publishes all of them, or none.

use super::op::{Kernel, KernelFn, Primitive};
use super::table::{self, Adapter, Registry};
use super::transport::Transport;
use crate::ffi::{Tag, User, c_text, callback_result, read_table, text};
use crate::runtime::{Device, Kind, MAX_KINDS};
use crate::schema::{MAX_ARGUMENTS, Schema, args_size};
use opdock_sdk::abi::*;
use opdock_sdk::program::Opcodes;
use opdock_sdk::{Abilities, Error, Result, ensure};
use std::collections::BTreeMap;
use std::path::Path;

/// The adapter that defines the built-in operators. Only its names may lack a namespace.
pub const BUILT_IN: &str = "opdock";

struct PendingOp {
    schema: Schema,
    validator: Option<Kernel>,
}

impl PendingOp {
    fn publish(self, registry: &mut Registry) {
        let op = registry.define(&self.schema);
        if let Some(primitive) = op.primitive {
            primitive.remember(op);
        }
        let Some(validator) = self.validator else { return };
        // A repeat is kept too: releasing it would free the `user` that the first one has.
        let validator = registry.keep(Kernel { next: op.validator.get(), ..validator });
        let mut earlier = std::iter::successors(validator.next, |other| other.next);
        if !earlier.any(|other| other.is_same_as(validator)) {
            op.versions().for_each(|version| version.validator.publish(validator));
        }
    }
}

struct PendingKernel {
    op: String,
    /// `None` for a composite.
    kind: Option<String>,
    replace: bool,
    kernel: Kernel,
}

impl PendingKernel {
    fn publish(self, registry: &mut Registry) {
        let kind = self.kind.and_then(|kind| registry.kind(&kind));
        let kernel = registry.keep(self.kernel);
        for version in registry.ops_by_name[self.op.as_str()].versions() {
            match kind {
                Some(kind) => version.kernel(kind).publish(kernel),
                None => version.composite.publish(kernel),
            }
        }
    }

    /// The published kernel whose place this one would take.
    fn rival(&self, registry: &Registry) -> Option<&'static Kernel> {
        let op = registry.ops_by_name.get(self.op.as_str())?;
        match &self.kind {
            Some(kind) => op.kernel(registry.kind(kind)?).get(),
            None => op.composite.get(),
        }
    }
}

#[repr(C)]
pub struct Registrar {
    tag: Tag,
    host: &'static opdock_host,
    name: Option<String>,
    abi_minor: u32,
    notes: Vec<String>,
    devices: Vec<Device>,
    ops: Vec<PendingOp>,
    kernels: Vec<PendingKernel>,
    transports: Vec<Transport>,
    /// The first refusal, which fails the registration even if the adapter carries on.
    refusal: Option<Error>,
}

crate::ffi::handle_type!(Registrar: opdock_registrar);

fn conflict(message: String) -> Error {
    Error::new(OPDOCK_ALREADY_EXISTS, message)
}

fn abilities_of(op: &str, desc: &opdock_kernel_desc) -> Result<Abilities> {
    let single_steps = desc.flags & OPDOCK_KERNEL_SINGLE_STEPS != 0;
    ensure!(
        matches!(op, "map" | "map_reduce") || (desc.opcodes == 0 && !single_steps),
        "{op}: desc.opcodes and OPDOCK_KERNEL_SINGLE_STEPS are for map and map_reduce"
    );
    let unknown = desc.opcodes & !Opcodes::ALL.0;
    ensure!(unknown == 0, "{op}: desc.opcodes has the unknown bits {unknown:#x}; make each with OPDOCK_OPCODE_BIT");
    Ok(Abilities { opcodes: if desc.opcodes == 0 { Opcodes::BASIC } else { Opcodes(desc.opcodes) }, single_steps })
}

impl Registrar {
    /// Without a `name`, the adapter has yet to declare itself.
    pub fn new(host: &'static opdock_host, name: Option<&str>) -> Self {
        Self {
            tag: Tag::Registrar,
            host,
            name: name.map(Into::into),
            abi_minor: OPDOCK_ABI_MINOR,
            notes: Vec::new(),
            devices: Vec::new(),
            ops: Vec::new(),
            kernels: Vec::new(),
            transports: Vec::new(),
            refusal: None,
        }
    }

    /// Runs an entry point and publishes what it registers.
    pub fn run(
        host: &'static opdock_host,
        file: &Path,
        entry: impl FnOnce(*mut opdock_registrar) -> opdock_status,
    ) -> Result<&'static Adapter> {
        let mut registrar = Self::new(host, None);
        let returned = callback_result(entry((&raw mut registrar).cast()));
        if let Some(refusal) = registrar.refusal.take() {
            return Err(registrar.with_versions(refusal));
        }
        returned?;
        let adapter = Adapter {
            name: c_text(registrar.name()?),
            file: file.into(),
            path: c_text(&file.to_string_lossy()),
            status: OPDOCK_OK,
            note: c_text(&registrar.notes.join("; ")),
            abi_minor: registrar.abi_minor,
        };
        let mut registry = table::write();
        if let Some(other) = registry.adapters.iter().find(|it| it.status == OPDOCK_OK && it.name == adapter.name) {
            return Err(conflict(format!(
                "an adapter named {:?} is loaded already, from {:?}",
                other.name, other.path
            )));
        }
        registrar.publish_to(&mut registry).map_err(|refusal| registrar.with_versions(refusal))?;
        let adapter = Box::leak(Box::new(adapter));
        registry.adapters.push(adapter);
        Ok(adapter)
    }

    /// Says so if the adapter is newer than the library, which is then the likely cause of a refusal.
    fn with_versions(&self, refusal: Error) -> Error {
        if self.abi_minor <= OPDOCK_ABI_MINOR {
            return refusal;
        }
        refusal.context(format_args!(
            "it was built for ABI version {OPDOCK_ABI_MAJOR}.{}, and this library has only \
             {OPDOCK_ABI_MAJOR}.{OPDOCK_ABI_MINOR}",
            self.abi_minor
        ))
    }

    /// Publishes registrations that a framework made outside any adapter.
    pub fn publish(mut self) -> Result {
        // The guard goes first, so that what is left in `self` is released outside the lock.
        let mut registry = table::write();
        self.publish_to(&mut registry)
    }

    /// Remembers the failure of a step.
    pub fn step(&mut self, what: &str, step: impl FnOnce(&mut Self) -> Result) -> Result {
        let Err(error) = step(self) else { return Ok(()) };
        let error = error.context(what);
        self.refusal.get_or_insert_with(|| error.clone());
        Err(error)
    }

    fn name(&self) -> Result<&str> {
        self.name.as_deref().ok_or_else(|| Error::invalid("the entry point must call adapter_declare first"))
    }

    pub fn declare(&mut self, abi_major: u32, abi_minor: u32, name: &str) -> Result {
        if abi_major != OPDOCK_ABI_MAJOR {
            let message = format!(
                "adapter {name:?} was built for ABI version {abi_major}.{abi_minor}, \
                 but this library has {OPDOCK_ABI_MAJOR}.{OPDOCK_ABI_MINOR}"
            );
            return Err(Error::new(OPDOCK_VERSION_MISMATCH, message));
        }
        ensure!(self.name.is_none(), "it was called twice");
        ensure!((1..=64).contains(&name.len()), "an adapter's name has 1 to 64 bytes, got {}", name.len());
        self.name = Some(name.into());
        self.abi_minor = abi_minor;
        Ok(())
    }

    pub fn note(&mut self, note: &str) {
        self.notes.push(note.into());
    }

    /// # Safety
    /// `desc` is NULL or as the header describes it.
    pub unsafe fn add_device(&mut self, desc: *const opdock_device_desc) -> Result {
        // SAFETY: a description starts as a table of callbacks does, and its text is NULL or C text.
        let device = unsafe {
            let (desc, user) = read_table(desc, "desc")?;
            Device::new(desc, user, self.name()?)?
        };
        self.devices.push(device);
        Ok(())
    }

    /// # Safety
    /// `desc` is NULL or as the header describes it.
    pub unsafe fn add_transport(&mut self, desc: *const opdock_transport_desc) -> Result {
        // SAFETY: `read` has the same contract.
        let transport = unsafe { Transport::read(desc) }?;
        self.name()?;
        self.transports.push(transport);
        Ok(())
    }

    /// Gives the operator's name.
    ///
    /// # Safety
    /// `desc` is NULL or as the header describes it.
    pub unsafe fn add_op(&mut self, desc: *const opdock_op_desc) -> Result<String> {
        // SAFETY: a description starts as a table of callbacks does.
        let (desc, user) = unsafe { read_table(desc, "desc") }?;
        // SAFETY: its text is NULL or C text.
        let schema = Schema::parse(unsafe { text(desc.schema, "desc.schema") }?)?;
        let name = schema.name.clone();
        let adapter = self.name()?;
        ensure!(
            adapter == BUILT_IN || name.contains("::"),
            "names without a namespace are kept for built-in operators; try \"{adapter}::{name}\""
        );
        let validator = match desc.validate {
            Some(run) => Some(self.kernel(run, user, args_size(schema.arguments.len()))?),
            None => None,
        };
        self.ops.push(PendingOp { schema, validator });
        Ok(name)
    }

    /// # Safety
    /// `desc` is NULL or as the header describes it.
    pub unsafe fn add_kernel(&mut self, desc: *const opdock_kernel_desc) -> Result {
        // SAFETY: a description starts as a table of callbacks does.
        let (desc, user) = unsafe { read_table(desc, "desc") }?;
        // SAFETY: its text is NULL or C text.
        let op = unsafe { text(desc.op, "desc.op") }?;
        let mut kind = None;
        if !desc.device_kind.is_null() {
            // SAFETY: its text is C text.
            let name = unsafe { text(desc.device_kind, "desc.device_kind") }?;
            Kind::check_name(name)?;
            kind = Some(name.into());
        }
        ensure!(
            kind.is_some() || Primitive::named(op).is_none(),
            "{op}: desc.device_kind is NULL, but a primitive's kernel must name its kind of device"
        );
        let run = desc.run.ok_or_else(|| Error::invalid(format!("{op}: desc.run is NULL")))?;
        let unknown_flags =
            desc.flags & !(OPDOCK_KERNEL_REPLACE | OPDOCK_KERNEL_SINGLE_STEPS | OPDOCK_KERNEL_NEEDS_PRIMITIVES);
        ensure!(unknown_flags == 0, "{op}: unknown flags {unknown_flags:#x}");
        let needs_primitives = desc.flags & OPDOCK_KERNEL_NEEDS_PRIMITIVES != 0;
        ensure!(!needs_primitives || kind.is_none(), "{op}: OPDOCK_KERNEL_NEEDS_PRIMITIVES is for a composite");
        let abilities = abilities_of(op, &desc)?;
        let kernel = Kernel { abilities, needs_primitives, ..self.kernel(run, user, desc.args_size)? };
        let replace = desc.flags & OPDOCK_KERNEL_REPLACE != 0;
        self.kernels.push(PendingKernel { op: op.into(), kind, replace, kernel });
        Ok(())
    }

    fn kernel(&self, run: KernelFn, user: User, args_size: u64) -> Result<Kernel> {
        Ok(Kernel {
            run,
            user,
            host: self.host,
            args_size,
            adapter: c_text(self.name()?),
            abilities: Abilities { opcodes: Opcodes::BASIC, single_steps: false },
            needs_primitives: false,
            next: None,
        })
    }

    /// Every check comes before the first change.
    fn publish_to(&mut self, registry: &mut Registry) -> Result {
        let kinds = self.kinds_after(registry)?;
        self.check_conflicts(registry)?;
        self.check_kernels(registry)?;

        registry.kinds = kinds;
        self.ops.drain(..).for_each(|op| op.publish(registry));
        self.kernels.drain(..).for_each(|kernel| kernel.publish(registry));
        for device in self.devices.drain(..) {
            let kind = registry.kind(&device.kind_name).expect("every kind was added above");
            let index = registry.devices.iter().filter(|other| other.kind == kind).count();
            registry.devices.push(device.publish(kind, index));
        }
        registry.transports.extend(self.transports.drain(..).map(|transport| &*Box::leak(Box::new(transport))));
        Ok(())
    }

    fn kinds_after(&self, registry: &Registry) -> Result<Vec<String>> {
        let mut kinds = if registry.kinds.is_empty() { vec!["cpu".into()] } else { registry.kinds.clone() };
        let of_devices = self.devices.iter().map(|device| &device.kind_name);
        for kind in of_devices.chain(self.kernels.iter().flat_map(|kernel| &kernel.kind)) {
            if !kinds.contains(kind) {
                ensure!(
                    kinds.len() < MAX_KINDS,
                    "there can be at most {MAX_KINDS} kinds of device; {kind:?} is one more"
                );
                kinds.push(kind.clone());
            }
        }
        Ok(kinds)
    }

    fn check_conflicts(&self, registry: &Registry) -> Result {
        for Device { kind_name, .. } in &self.devices {
            if let Some(other) = registry.devices.iter().find(|other| other.kind_name == *kind_name) {
                return Err(conflict(format!("devices of kind {kind_name:?} belong to adapter {:?}", other.adapter)));
            }
        }
        let mut longest = BTreeMap::new();
        for PendingOp { schema, .. } in &self.ops {
            let published = registry.ops_by_name.get(schema.name.as_str()).map(|op| &op.schema);
            let known = longest.entry(&schema.name).or_insert(published.unwrap_or(schema));
            if schema.covers(known) {
                *known = schema;
            } else if !known.covers(schema) {
                return Err(conflict(format!("schema {:?} conflicts with {:?}", schema.text, known.text)));
            }
        }
        for (index, transport) in self.transports.iter().enumerate() {
            let mut others = registry.transports.iter().copied().chain(&self.transports[..index]);
            if others.any(|other| other.name == transport.name) {
                return Err(conflict(format!("a transport named {:?} exists already", transport.name)));
            }
        }
        Ok(())
    }

    fn check_kernels(&self, registry: &Registry) -> Result {
        let defined: BTreeMap<_, _> = self.ops.iter().map(|op| (&op.schema.name, &op.schema)).collect();
        let mut earlier = BTreeMap::new();
        for pending @ PendingKernel { op: name, kind, replace, kernel } in &self.kernels {
            let schema = match defined.get(name) {
                Some(schema) => schema,
                None => &registry.op(name).map_err(|error| error.context("kernel_register"))?.schema,
            };
            let least = args_size(schema.required);
            ensure!(
                (least..=args_size(MAX_ARGUMENTS)).contains(&kernel.args_size) && kernel.args_size.is_multiple_of(8),
                "the kernel for {name} has args_size {}, but the operator's arguments take {least} bytes",
                kernel.args_size
            );
            let unpublished_rival = earlier.insert((name, kind), kernel);
            if let Some(rival) = pending.rival(registry).or(unpublished_rival)
                && !replace
            {
                return Err(conflict(format!(
                    "adapter {:?} has a kernel for {name} on {} already; OPDOCK_KERNEL_REPLACE takes its place",
                    rival.adapter,
                    kind.as_deref().unwrap_or("every device")
                )));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
