use super::*;
use crate::host::HOST;
use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

unsafe extern "C" fn succeed(_: *mut c_void, _: *const opdock_call, _: *const c_void) -> opdock_status {
    OPDOCK_OK
}

unsafe extern "C" fn count_release(user: *mut c_void) {
    // SAFETY: `add_kernel` makes a counter the `user`.
    unsafe { &*user.cast::<AtomicUsize>() }.fetch_add(1, Relaxed);
}

fn define(registrar: &mut Registrar, schema: &CStr) -> Result<String> {
    let (struct_size, user) = (size_of::<opdock_op_desc>() as u64, std::ptr::null_mut());
    let desc = opdock_op_desc { struct_size, user, release: None, schema: schema.as_ptr(), validate: Some(succeed) };
    // SAFETY: the description is whole.
    unsafe { registrar.add_op(&desc) }
}

/// Adds a kernel of one argument for the kind `chip`, and gives how often it has been released.
fn add_kernel(registrar: &mut Registrar, op: &CStr, flags: u64) -> &'static AtomicUsize {
    let releases = &*Box::leak(Box::new(AtomicUsize::new(0)));
    let desc = opdock_kernel_desc {
        struct_size: size_of::<opdock_kernel_desc>() as u64,
        user: std::ptr::from_ref(releases).cast_mut().cast(),
        release: Some(count_release),
        op: op.as_ptr(),
        device_kind: c"chip".as_ptr(),
        run: Some(succeed),
        args_size: args_size(1),
        flags,
        opcodes: 0,
    };
    // SAFETY: the description is whole.
    unsafe { registrar.add_kernel(&desc) }.unwrap();
    releases
}

fn register(registry: &mut Registry, adapter: &str, steps: impl FnOnce(&mut Registrar)) -> Result {
    let mut registrar = Registrar::new(&HOST, Some(adapter));
    steps(&mut registrar);
    registrar.publish_to(registry)
}

/// A registry in which the adapter `first` has defined `acme::op(tensor x)`, with a kernel.
fn registry() -> Registry {
    let mut registry = Registry::new();
    register(&mut registry, "first", |registrar| {
        define(registrar, c"acme::op(tensor x)").unwrap();
        add_kernel(registrar, c"acme::op", 0);
    })
    .unwrap();
    registry
}

fn owner_of_kernel(registry: &Registry, op: &crate::registry::Op) -> String {
    op.kernel(registry.kind("chip").unwrap()).get().unwrap().adapter.to_string_lossy().into()
}

#[test]
fn one_refusal_publishes_nothing_and_releases_everything() {
    let (mut registry, mut releases) = (registry(), Vec::new());
    let outcome = register(&mut registry, "second", |registrar| {
        define(registrar, c"acme::other(tensor x)").unwrap();
        releases.extend([c"acme::other", c"acme::op"].map(|op| add_kernel(registrar, op, 0)));
    });
    assert_eq!(outcome.unwrap_err().status(), OPDOCK_ALREADY_EXISTS);
    assert!(registry.op("acme::other").is_err());
    assert_eq!(Vec::from_iter(releases.iter().map(|count| count.load(Relaxed))), [1, 1]);
}

#[test]
fn a_longer_schema_shares_its_kernels_with_the_shorter_one() {
    let mut registry = registry();
    let short = registry.op("acme::op").unwrap();
    register(&mut registry, "second", |registrar| _ = define(registrar, c"acme::op(tensor x; i64 n)")).unwrap();
    let long = registry.op("acme::op").unwrap();
    assert_eq!([short.args_size, long.args_size], [16, 24]);
    assert_eq!(owner_of_kernel(&registry, long), "first");

    register(&mut registry, "third", |registrar| _ = add_kernel(registrar, c"acme::op", OPDOCK_KERNEL_REPLACE))
        .unwrap();
    assert_eq!([short, long].map(|op| owner_of_kernel(&registry, op)), ["third", "third"]);
    assert!(long.validator.get().unwrap().next.is_none(), "the same validator runs once");
}

#[test]
fn each_refusal_names_its_cause() {
    let refusal = |steps: fn(&mut Registrar)| register(&mut registry(), "second", steps).unwrap_err().to_string();
    assert!(refusal(|it| _ = define(it, c"acme::op(tensor y)")).contains("conflicts with"));
    assert!(refusal(|it| _ = add_kernel(it, c"acme::missing", 0)).contains("no operator is named"));
    let too_short = |registrar: &mut Registrar| {
        define(registrar, c"acme::two(tensor x, tensor y)").unwrap();
        add_kernel(registrar, c"acme::two", 0);
    };
    assert!(refusal(too_short).contains("arguments take 24 bytes"));

    let mut registrar = Registrar::new(&HOST, None);
    assert!(define(&mut registrar, c"acme::op()").unwrap_err().message().contains("adapter_declare first"));
    assert_eq!(registrar.declare(2, 0, "acme").unwrap_err().status(), OPDOCK_VERSION_MISMATCH);
    registrar.declare(1, 0, "acme").unwrap();
    assert!(define(&mut registrar, c"op()").unwrap_err().message().contains("try \"acme::op\""));
}
