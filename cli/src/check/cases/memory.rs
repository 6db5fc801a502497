//! Allocate, free and copy.

use super::Suite;
use crate::check::requirement::{Failure, Requirement};
use crate::check::session::{Session, Stop, same_bytes};
use crate::client::{Buffer, Context, Device, status_name};
use fastrand::Rng;
use opdock::capi::*;
use opdock_sdk::abi::*;

const SIZES: [usize; 9] = [1, 3, 8, 63, 256, 1001, 4097, 65_537, (1 << 20) + 5];

pub fn add(suite: &mut Suite) {
    suite.add("memory/alignment", |session| {
        session.needs(OPDOCK_FEATURE_FLAT_ADDRESSES, "its allocations are handles")?;
        alignment(session, OPDOCK_MEMORY_DEVICE)
    });
    suite.add("memory/pinned_alignment", |session| {
        session.needs(OPDOCK_FEATURE_PINNED_MEMORY, "it has no pinned memory")?;
        alignment(session, OPDOCK_MEMORY_PINNED)
    });
    suite.add("memory/distinct", distinct);
    suite.add("memory/out_of_memory", out_of_memory);
    suite.add("memory/figures", figures);
    suite.add("memory/threads", threads);
    suite.add("copy/whole", |session| {
        Ok(SIZES.into_iter().try_for_each(|size| round_trip(&session.context, size, &mut session.random))?)
    });
    suite.add("copy/to_device", |session| parts(session, OPDOCK_COPY_TO_DEVICE));
    suite.add("copy/to_host", |session| parts(session, OPDOCK_COPY_TO_HOST));
    suite.add("copy/on_device", |session| parts(session, OPDOCK_COPY_ON_DEVICE));
    suite.add("copy/within_one_allocation", within_one_allocation);
    suite.add("copy/other_devices", other_devices);
    suite.add("copy/huge", huge);
}

fn noise(random: &mut Rng, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    random.fill(&mut bytes);
    bytes
}

fn alignment(session: &Session, memory: i32) -> Result<(), Stop> {
    let mut held = Vec::new();
    for (alignment, size) in (0..=12).flat_map(|power| [1, 100, 5000].map(|size| (1 << power, size))) {
        let buffer = Buffer::allocate(&session.context, size, alignment, memory)?;
        let base = buffer.base();
        let message = || format!("{size} bytes aligned to {alignment} were given at {base:p}");
        Requirement::Alignment.unless((base as u64).is_multiple_of(alignment), message)?;
        held.push(buffer);
    }
    Ok(())
}

fn distinct(session: &mut Session) -> Result<(), Stop> {
    let mut held: Vec<(Buffer, Vec<u8>)> = Vec::new();
    for _ in 0..200 {
        let size = session.random.usize(1..3000);
        let contents = noise(&mut session.random, size);
        held.push((Buffer::holding(&session.context, &contents)?, contents));
        // Freeing some gives a caching allocator blocks to reuse.
        if session.random.u8(..3) == 0 {
            held.swap_remove(session.random.usize(..held.len()));
        }
    }
    for (buffer, contents) in &held {
        same_bytes(Requirement::Distinct, "an allocation, once others were written", &buffer.read()?, contents)?;
    }
    Ok(())
}

fn out_of_memory(session: &mut Session) -> Result<(), Stop> {
    let status = Buffer::new(&session.context, 1 << 60).map_or_else(|error| error.status(), |_| OPDOCK_OK);
    let message = || format!("allocating 2^60 bytes gave {}, not OPDOCK_OUT_OF_MEMORY", status_name(status));
    Requirement::OutOfMemory.unless(status == OPDOCK_OUT_OF_MEMORY, message)?;
    let afterwards = round_trip(&session.context, 1000, &mut session.random);
    Ok(afterwards.map_err(|failure| Requirement::OutOfMemory.fail(format!("afterwards, {}", failure.message)))?)
}

fn figures(session: &mut Session) -> Result<(), Stop> {
    let (free, total) = match session.context.device().memory() {
        Err(error) if error.status() == OPDOCK_UNSUPPORTED => return Err(Stop::Skipped(error.to_string())),
        figures => figures?,
    };
    Ok(Requirement::Figures.unless(total > 0 && free <= total, || format!("{free} of {total} bytes are free"))?)
}

fn threads(session: &mut Session) -> Result<(), Stop> {
    let device = session.context.device();
    let work = |mut random: Rng| {
        let default = Context::new(device);
        let contexts = [default.with_new_stream()?, default];
        (0..40).try_for_each(|turn| round_trip(&contexts[turn % 2], random.usize(1..20_000), &mut random))
    };
    let outcome = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| session.random.fork()).map(|random| scope.spawn(|| work(random)));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the thread does not panic"))
    });
    Ok(outcome.map_err(|failure| Requirement::Threads.fail(format!("on one of 4 threads, {}", failure.message)))?)
}

fn other_devices(session: &mut Session) -> Result<(), Stop> {
    let own = session.context.device();
    let others: Vec<_> = Device::all()?.into_iter().filter(|it| it.kind == own.kind && it.name != own.name).collect();
    if others.is_empty() {
        return Err(Stop::Skipped("it is the only device of its kind".into()));
    }
    let contents = noise(&mut session.random, 1000);
    let buffer = Buffer::holding(&session.context, &contents)?;
    for other in others {
        round_trip(&Context::new(&other), 1000, &mut session.random)?;
        same_bytes(Requirement::Copies, &format!("a copy after {} was used", other.name), &buffer.read()?, &contents)?;
    }
    Ok(())
}

fn round_trip(context: &Context, size: usize, random: &mut Rng) -> Result<(), Failure> {
    let contents = noise(random, size);
    let returned = Buffer::holding(context, &contents)?.read()?;
    same_bytes(Requirement::Copies, "a copy to the device and back", &returned, &contents)
}

/// Copies between the middles of two larger blocks, and looks at both whole.
fn parts(session: &mut Session, direction: i32) -> Result<(), Stop> {
    let Session { context, random, .. } = session;
    for (size, [from, to]) in SIZES.into_iter().flat_map(|size| [[0, 0], [256, 512], [3, 10]].map(|it| (size, it))) {
        let (source, mut target) = (noise(random, size + 1024), noise(random, size + 1024));
        let mut expected = target.clone();
        expected[to..to + size].copy_from_slice(&source[from..from + size]);
        let (device_source, device_target) = (Buffer::holding(context, &source)?, Buffer::holding(context, &target)?);
        match direction {
            OPDOCK_COPY_TO_DEVICE => device_target.write(to, &source[from..from + size])?,
            OPDOCK_COPY_TO_HOST => device_source.read_into(from, &mut target[to..to + size])?,
            _ => device_target.queue_copy(context, to, &device_source, from..from + size)?,
        }
        context.synchronize()?;
        let result = if direction == OPDOCK_COPY_TO_HOST { target } else { device_target.read()? };
        let copy = format!("a copy of {size} bytes from offset {from} to offset {to}");
        same_bytes(Requirement::Copies, &format!("the target of {copy}"), &result, &expected)?;
        same_bytes(Requirement::Copies, &format!("the source of {copy}"), &device_source.read()?, &source)?;
    }
    Ok(())
}

/// Offsets past 2^32 in each direction, and then one copy that long. Only the two ends of a buffer are looked at.
fn huge(session: &mut Session) -> Result<(), Stop> {
    const FAR: usize = 1 << 32;
    const MARK: usize = 1000;
    session.needs_memory(2 * FAR)?;
    let [near, far] = [(); 2].map(|()| noise(&mut session.random, MARK));
    let (context, from, to) = (&session.context, session.huge_buffer(FAR + MARK)?, session.huge_buffer(FAR + MARK)?);
    let holds = |buffer: &Buffer, marks: [&[u8]; 2], what: &str| {
        [0, FAR].into_iter().zip(marks).try_for_each(|(offset, mark)| {
            let mut found = [0; MARK];
            buffer.read_into(offset, &mut found)?;
            same_bytes(Requirement::Huge, &format!("what {what} left at offset {offset}"), &found, mark)
        })
    };
    from.write(0, &near).and(from.write(FAR, &far))?;
    holds(&from, [&near, &far], "two copies to the device")?;
    to.queue_copy(context, 0, &from, FAR..FAR + MARK).and(to.queue_copy(context, FAR, &from, 0..MARK))?;
    holds(&to, [&far, &near], "two copies on the device")?;
    to.queue_copy(context, 0, &from, 0..FAR + MARK)?;
    Ok(holds(&to, [&near, &far], "a copy of more than 4 GiB")?)
}

fn within_one_allocation(session: &mut Session) -> Result<(), Stop> {
    let mut contents = noise(&mut session.random, 3000);
    let buffer = Buffer::holding(&session.context, &contents)?;
    buffer.queue_copy(&session.context, 1001, &buffer, 1..1001)?;
    session.context.synchronize()?;
    contents.copy_within(1..1001, 1001);
    Ok(same_bytes(Requirement::Copies, "an allocation after a copy within it", &buffer.read()?, &contents)?)
}
