//! Validation and routing, on operators and a device that are never published.

use super::validate::Request;
use super::{Route, run};
use crate::ffi::{Handle, read_table};
use crate::host::HOST;
use crate::registry::{Kernel, Op};
use crate::runtime::{Device, Kind, cpu};
use crate::schema::Schema;
use opdock_sdk::abi::*;
use opdock_sdk::{Address, DType, Result, View};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

const CHIP: Kind = Kind::at(31);

/// Host memory under another name.
fn chip() -> &'static Device {
    crate::loader::initialize().unwrap();
    let (kind, description) = (c"chip".as_ptr(), std::ptr::null());
    let desc = opdock_device_desc { kind, description, release: None, location_type: 0, ..cpu().desc };
    // SAFETY: the description is whole.
    unsafe { Device::new(desc, read_table(&desc, "desc").unwrap().1, "test") }.unwrap().publish(CHIP, 0)
}

fn define(schema: &str) -> &'static Op {
    Box::leak(Box::new(Op::new(Schema::parse(schema).unwrap(), None)))
}

thread_local!(static RAN: RefCell<Vec<&'static str>> = RefCell::default());

/// A kernel that notes its name in `RAN`, and returns `status`.
fn kernel(name: &'static str, status: opdock_status, args_size: u64) -> &'static Kernel {
    unsafe extern "C" fn note(user: *mut c_void, _: *const opdock_call, _: *const c_void) -> opdock_status {
        // SAFETY: `kernel` makes this pair the `user`.
        let (name, status) = unsafe { *user.cast::<(&str, opdock_status)>() };
        RAN.with_borrow_mut(|ran| ran.push(name));
        status
    }
    let (struct_size, user) = (size_of::<opdock_op_desc>() as u64, Box::into_raw(Box::new((name, status))).cast());
    let table = opdock_op_desc { struct_size, user, release: None, schema: std::ptr::null(), validate: None };
    // SAFETY: the table is whole.
    let (_, user) = unsafe { read_table(&table, "table") }.unwrap();
    let abilities = opdock_sdk::Abilities { opcodes: opdock_sdk::program::Opcodes::BASIC, single_steps: false };
    Box::leak(Box::new(Kernel {
        run: note,
        user,
        host: &HOST,
        args_size,
        adapter: c"test".into(),
        abilities,
        needs_primitives: false,
        next: None,
    }))
}

fn request(op: &'static Op, device: &'static Device, words: &[u64]) -> Request {
    assert_eq!(device.plain_context.device, device.handle());
    // SAFETY: each test keeps `words`, and what they point to, for as long as the request.
    unsafe { Request::new(op, &device.plain_context, words.as_ptr()) }
}

/// Gives the route, and the kernels that ran.
fn route_of(op: &'static Op, words: &[u64]) -> (Result<Route>, Vec<&'static str>) {
    let mut route = None;
    let outcome = request(op, chip(), words).check_and_run(|call| run(call).map(|taken| route = Some(taken)));
    (outcome.map(|()| route.unwrap()), RAN.take())
}

/// An operator whose kernel, composite and cpu kernel return these statuses, where it has them.
fn with_kernels(statuses: [Option<opdock_status>; 3]) -> &'static Op {
    let op = define("test::op(i64 n; i64 later)");
    let slots = [("kernel", op.kernel(CHIP)), ("composite", &op.composite), ("cpu", op.kernel(Kind::CPU))];
    for ((name, slot), status) in slots.into_iter().zip(statuses) {
        if let Some(status) = status {
            slot.publish(kernel(name, status, if name == "kernel" { 16 } else { 24 }));
        }
    }
    op
}

const OK: Option<opdock_status> = Some(OPDOCK_OK);
const DECLINES: Option<opdock_status> = Some(OPDOCK_UNSUPPORTED);
const FAILS: Option<opdock_status> = Some(OPDOCK_DEVICE_ERROR);

#[test]
fn only_declining_leads_to_the_next_route() {
    let cases: [(_, _, &[&str]); 7] = [
        ([OK, OK, OK], Ok(Route::Native), &["kernel"]),
        ([None, OK, OK], Ok(Route::Composite), &["composite"]),
        ([None, None, OK], Ok(Route::Fallback), &["cpu"]),
        ([DECLINES, DECLINES, OK], Ok(Route::Fallback), &["kernel", "composite", "cpu"]),
        ([FAILS, OK, OK], Err(OPDOCK_DEVICE_ERROR), &["kernel"]),
        ([DECLINES, FAILS, OK], Err(OPDOCK_DEVICE_ERROR), &["kernel", "composite"]),
        ([DECLINES, None, None], Err(OPDOCK_UNSUPPORTED), &["kernel"]),
    ];
    for (statuses, expected, expected_kernels) in cases {
        let (route, ran) = route_of(with_kernels(statuses), &[16, 1]);
        assert_eq!((route.map_err(|error| error.status()), &ran[..]), (expected, expected_kernels), "{statuses:?}");
    }
}

#[test]
fn an_older_kernel_never_sees_a_call_that_sets_a_later_argument() {
    let op = with_kernels([OK, OK, None]);
    assert_eq!(route_of(op, &[24, 1, 0]).1, ["kernel"]);
    assert_eq!(route_of(op, &[24, 1, 5]).1, ["composite"]);
    assert_eq!(route_of(op, &[32, 1, 0, 0]).1, ["kernel"]);
    let (refusal, ran) = route_of(op, &[32, 1, 0, 5]);
    assert_eq!((refusal.unwrap_err().status(), ran.len()), (OPDOCK_UNSUPPORTED, 0));
    assert_eq!([&op.counters(CHIP).declined, &op.counters(CHIP).composite].map(|count| count.load(Relaxed)), [1, 1]);
}

/// An f32 tensor that starts `start` elements into memory which is never touched.
fn tensor(device: &Device, start: u64, shape: &[i64], strides: &[i64]) -> View {
    let address = Address::new(std::ptr::without_provenance(1 << 20), 4 * start);
    // SAFETY: validation reads no tensor data.
    unsafe { View::new(device.location, address, DType::F32, shape, Some(strides)) }
}

fn slot<T>(value: &T) -> u64 {
    std::ptr::from_ref(value) as u64
}

#[test]
fn a_refusal_names_the_operator_the_argument_and_the_cause() {
    let (op, chip) = (define("test::op(tensor x, out tensor y aliases x, host tensor? z, i64[]? sizes)"), chip());
    let [x, shifted, apart] = [0, 1, 4].map(|start| tensor(chip, start, &[4], &[1]));
    let [x, shifted, apart] = [&x, &shifted, &apart].map(|view| slot(view.raw()));
    let negative = opdock_list { struct_size: 24, count: -1, items: std::ptr::null() };
    let check = |slots: [u64; 4]| {
        let words = [&[40], &slots[..]].concat();
        request(op, chip, &words).check_and_run(|_| Ok(())).map_err(|error| error.to_string())
    };
    assert_eq!([check([x, x, 0, 0]), check([x, apart, 0, 0])], [Ok(()), Ok(())]);
    for (slots, message) in [
        ([0, x, 0, 0], "test::op: argument 'x': it is NULL"),
        ([x, shifted, 0, 0], "test::op: arguments 'x' and 'y' overlap in memory without being the same view"),
        ([x, x, apart, 0], "test::op: argument 'z': expected a tensor on the host"),
        ([x, x, 0, slot(&negative)], "test::op: argument 'sizes': a list has 0 to 16777216 items, got -1"),
    ] {
        assert!(check(slots).is_err_and(|error| error.starts_with(message)), "{:?}", check(slots));
    }
}

#[test]
fn a_kernel_is_given_strides_where_the_caller_gave_none() {
    let chip = chip();
    let view = tensor(chip, 0, &[2, 3], &[0, 0]);
    let bare = opdock_tensor { strides: std::ptr::null(), ..*view.raw() };
    let items = [&bare, &bare];
    let list = opdock_sdk::List::new(&items);
    for (schema, argument, count) in [("test::op(tensor x)", slot(&bare), 1), ("test::op(tensor[] x)", slot(&list), 2)]
    {
        let mut seen = Vec::new();
        let outcome = request(define(schema), chip, &[16, argument]).check_and_run(|call| {
            seen.extend(call.args.tensors().map(|(_, tensor)| tensor.strides().to_vec()));
            Ok(())
        });
        assert_eq!((outcome.is_ok(), seen), (true, vec![vec![3, 1]; count]));
    }
}

#[test]
fn the_fast_path_accepts_only_what_the_full_checks_do() {
    let (op, chip) = (define("test::op(tensor x, out tensor y aliases x)"), chip());
    let layout =
        || (0..12u64, prop::array::uniform2(-1..3i64), prop::sample::select(vec![[2, 1], [1, 1], [0, 1], [1, 2]]));
    let config =
        ProptestConfig { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let accepted = std::cell::Cell::new(0);
    proptest!(config, |(layouts in [layout(), layout()])| {
        let [x, y] = layouts.map(|(start, shape, strides)| tensor(chip, start, &shape, &strides));
        let words = [24, slot(x.raw()), slot(y.raw())];
        if request(op, chip, &words).accept_quickly().is_some() {
            accepted.set(accepted.get() + 1);
            prop_assert!(request(op, chip, &words).check_and_run(|_| Ok(())).is_ok());
        }
    });
    assert!(accepted.get() > 5, "the fast path accepted {} calls", accepted.get());
}
