//! The order of work on a stream. Each case queues its work behind a backlog, so that a missing wait shows.

use super::copy_chain::{CopyChain, Pinned, SIZE};
use crate::client::{Buffer, Context, Event, Feature, Result};
use crate::harness::{Backlog, Requirement, Session, Stop, Suite, same_bytes};

pub fn add(suite: &mut Suite) {
    suite.add("stream/handle", handle);
    suite.add("stream/default_order", |session| {
        session.needs(Feature::Asynchronous)?;
        order(&CopyChain::new(session)?, &session.context)
    });
    suite.add("stream/order", |session| {
        session.needs(Feature::Streams)?;
        order(&CopyChain::new(session)?, &session.context.with_new_stream()?)
    });
    suite.add("stream/destroy_with_work", destroy_with_work);
    suite.add("stream/free_order", free_order);
    suite.add("stream/pinned_free_order", |session| {
        session.needs(Feature::Asynchronous)?;
        session.needs(Feature::PinnedMemory)?;
        pinned_free_order(session, &session.context.with_new_stream()?)?;
        pinned_free_order(session, &session.context.clone())
    });
}

/// NULL fails nothing, since an adapter may mean it. If it does not, the note explains the failures of other cases.
fn handle(session: &mut Session) -> Result<(), Stop> {
    session.needs(Feature::Streams)?;
    let stream = session.context.with_new_stream()?;
    if !stream.has_null_handle()? {
        return Ok(());
    }
    // Destroying the default stream might end the process before the note is sent.
    std::mem::forget(stream);
    Err(Stop::Skipped("stream_create gave NULL, which names the default stream".into()))
}

fn order(chain: &CopyChain, stream: &Context) -> Result<(), Stop> {
    let _backlog = chain.send(stream)?;
    chain.receive(stream)?;
    // This one must not overtake those that read its target.
    chain.first.queue_copy(stream, 0, &Buffer::new(stream, SIZE)?, 0..SIZE)?;
    stream.synchronize()?;
    Ok(chain.has_arrived(Requirement::StreamOrder, "on one stream, after a wait for it")?)
}

fn destroy_with_work(session: &mut Session) -> Result<(), Stop> {
    session.needs(Feature::Streams)?;
    let chain = CopyChain::new(session)?;
    let stream = session.context.with_new_stream()?;
    let backlog = chain.send(&stream)?;
    chain.receive(&stream)?;
    let done = Event::recorded_on(&stream)?;
    drop(backlog);
    stream.destroy_stream()?;
    done.synchronize()?;
    Ok(chain.has_arrived(Requirement::StreamOrder, "on a stream that was then destroyed")?)
}

fn free_order(session: &mut Session) -> Result<(), Stop> {
    session.needs(Feature::Streams)?;
    let contents = session.noise(SIZE);
    let stream = session.context.with_new_stream()?;
    let other = session.context.with_new_stream()?;
    let target = Buffer::holding(&session.context, &[0; SIZE])?;
    let source = Buffer::holding(&stream, &contents)?;
    let _backlog = Backlog::queue(&stream)?;
    target.queue_copy(&stream, 0, &source, 0..SIZE)?;
    source.free()?;
    let _next_users = (0..8).map(|_| Buffer::holding(&other, &[4; SIZE])).collect::<Result<Vec<_>>>()?;
    stream.synchronize()?;
    Ok(same_bytes(Requirement::FreeOrder, "a queued copy from memory that was then freed", &target.read()?, &contents)?)
}

fn pinned_free_order(session: &mut Session, stream: &Context) -> Result<(), Stop> {
    const BLOCKS: usize = 16;
    let contents = session.noise(BLOCKS * SIZE);
    let other = session.context.with_new_stream()?;
    let target = Buffer::holding(&session.context, &[0; BLOCKS * SIZE])?;
    let sources =
        contents.as_chunks().0.iter().map(|part| Pinned::holding(stream, part)).collect::<Result<Vec<_>>>()?;
    let _backlog = Backlog::queue(stream)?;
    for (index, source) in sources.iter().enumerate() {
        source.queue_copy_to(stream, &target, index * SIZE)?;
    }
    for source in sources {
        // SAFETY: its one copy is on its own stream.
        unsafe { source.free() }?;
    }
    // The blocks may have gone back to the process's heap, or to a pool of the adapter's.
    let _next_on_the_heap = std::hint::black_box(vec![vec![4u8; SIZE]; 16 * BLOCKS]);
    let next_pinned = (0..2 * BLOCKS).map(|_| Pinned::holding(&other, &[4; SIZE])).collect::<Result<Vec<_>>>()?;
    stream.synchronize()?;
    for block in next_pinned {
        // SAFETY: no copy uses it.
        unsafe { block.free() }?;
    }
    let copies = "queued copies from pinned memory that was then freed";
    Ok(same_bytes(Requirement::FreeOrder, copies, &target.read()?, &contents)?)
}
