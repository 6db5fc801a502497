//! Streams and events. Each case queues its work behind a backlog, so that a missing wait shows.

use super::Suite;
use crate::check::requirement::Requirement;
use crate::check::session::{Backlog, Session, Stop, same_bytes};
use crate::client::{Buffer, Context, Event, Result};
use opdock::capi::*;
use opdock_sdk::abi::*;
use std::mem::ManuallyDrop;
use std::time::{Duration, Instant};

const SIZE: usize = 4096;

type Body = fn(&mut Session, Relay) -> Result<(), Stop>;

pub fn add(suite: &mut Suite) {
    let asynchronous = (OPDOCK_FEATURE_ASYNCHRONOUS, "it is synchronous");
    let streams = (OPDOCK_FEATURE_STREAMS, "it has no streams");
    let events = (OPDOCK_FEATURE_EVENTS, "it has no events");
    let cases: [(&str, _, Body); 10] = [
        ("stream/default_order", asynchronous, |session, relay| order(&session.context, &relay)),
        ("stream/order", streams, |session, relay| order(&session.context.with_new_stream()?, &relay)),
        ("stream/destroy_with_work", streams, destroy_with_work),
        ("stream/free_order", streams, free_order),
        ("event/unrecorded", events, unrecorded),
        ("event/synchronize", events, |session, relay| completion(session, &relay, Event::synchronize)),
        ("event/query", events, |session, relay| completion(session, &relay, poll)),
        ("event/wait", events, |session, relay| wait(session, &relay, false)),
        ("event/wait_then_reuse", events, |session, relay| wait(session, &relay, true)),
        ("event/elapsed", events, elapsed),
    ];
    for (name, (feature, without_it), body) in cases {
        suite.add(name, move |session| {
            session.needs(feature, without_it)?;
            let relay = Relay::new(session)?;
            body(session, relay)
        });
    }
}

/// Pinned memory, which a device copies without making the host wait. It is never freed, so that no copy outlives it.
struct Pinned(*mut [u8]);

impl Pinned {
    fn holding(context: &Context, contents: &[u8; SIZE]) -> Result<Self> {
        let base = ManuallyDrop::new(Buffer::allocate(context, SIZE, 0, OPDOCK_MEMORY_PINNED)?).base();
        context.synchronize()?;
        // SAFETY: pinned memory is the host's, and this block is new.
        unsafe { base.cast::<[u8; SIZE]>().write(*contents) };
        Ok(Self(base.cast::<[u8; SIZE]>()))
    }

    fn queue_to(&self, stream: &Context, to: &Buffer) -> Result {
        // SAFETY: the block is never freed.
        unsafe { to.queue_write(stream, 0, self.0) }
    }

    fn queue_from(&self, stream: &Context, from: &Buffer) -> Result {
        // SAFETY: the block is never freed.
        unsafe { from.queue_read(stream, 0, self.0) }
    }

    fn now(&self) -> [u8; SIZE] {
        // SAFETY: the block is never freed, and a device that keeps the rules has finished with it.
        unsafe { self.0.cast::<[u8; SIZE]>().read_volatile() }
    }
}

/// Passes bytes from the host through two device buffers and back. Only the right order delivers them.
struct Relay {
    contents: [u8; SIZE],
    sent: Pinned,
    first: Buffer,
    second: Buffer,
    received: Pinned,
}

impl Relay {
    fn new(session: &mut Session) -> Result<Self> {
        let (context, contents) = (&session.context, std::array::from_fn(|_| session.random.u8(..)));
        Ok(Self {
            sent: Pinned::holding(context, &contents)?,
            first: Buffer::holding(context, &[1; SIZE])?,
            second: Buffer::holding(context, &[2; SIZE])?,
            received: Pinned::holding(context, &[3; SIZE])?,
            contents,
        })
    }

    fn send(&self, stream: &Context) -> Result<Backlog> {
        let backlog = Backlog::queue(stream)?;
        self.sent.queue_to(stream, &self.first)?;
        self.second.queue_copy(stream, 0, &self.first, 0..SIZE).map(|()| backlog)
    }

    fn receive(&self, stream: &Context) -> Result {
        self.received.queue_from(stream, &self.second)
    }

    fn has_arrived(&self, requirement: Requirement, when: &str) -> Result<(), Stop> {
        Ok(same_bytes(requirement, &format!("the last of three copies {when}"), &self.received.now(), &self.contents)?)
    }
}

fn order(stream: &Context, relay: &Relay) -> Result<(), Stop> {
    let _backlog = relay.send(stream)?;
    relay.receive(stream)?;
    // This one must not overtake those that read its target.
    relay.first.queue_copy(stream, 0, &Buffer::new(stream, SIZE)?, 0..SIZE)?;
    stream.synchronize()?;
    relay.has_arrived(Requirement::StreamOrder, "on one stream, after a wait for it")
}

fn destroy_with_work(session: &mut Session, relay: Relay) -> Result<(), Stop> {
    let (stream, event) = (session.context.with_new_stream()?, Event::new(session.context.device())?);
    let backlog = relay.send(&stream)?;
    relay.receive(&stream)?;
    event.record(&stream)?;
    drop((backlog, stream));
    event.synchronize()?;
    relay.has_arrived(Requirement::StreamOrder, "on a stream that was then destroyed")
}

fn free_order(session: &mut Session, relay: Relay) -> Result<(), Stop> {
    let (stream, other) = (session.context.with_new_stream()?, session.context.with_new_stream()?);
    let freed = Buffer::holding(&stream, &relay.contents)?;
    let _backlog = Backlog::queue(&stream)?;
    relay.second.queue_copy(&stream, 0, &freed, 0..SIZE)?;
    drop(freed);
    let _next_users = (0..8).map(|_| Buffer::holding(&other, &[4; SIZE])).collect::<Result<Vec<_>>>()?;
    stream.synchronize()?;
    let copy = "a queued copy from memory that was then freed";
    Ok(same_bytes(Requirement::FreeOrder, copy, &relay.second.read()?, &relay.contents)?)
}

fn unrecorded(session: &mut Session, _: Relay) -> Result<(), Stop> {
    let event = Event::new(session.context.device())?;
    Requirement::Events.unless(event.is_done()?, || "an event that was never recorded is not done".into())?;
    event.hold_back(&session.context)?;
    Ok(event.synchronize().and(session.context.synchronize())?)
}

fn poll(event: &Event) -> Result {
    while !event.is_done()? {
        std::thread::sleep(Duration::from_micros(20));
    }
    Ok(())
}

fn completion(session: &mut Session, relay: &Relay, wait: fn(&Event) -> Result) -> Result<(), Stop> {
    let (stream, event) = (session.context.with_new_stream()?, Event::new(session.context.device())?);
    // The second recording is the one that counts.
    event.record(&stream).and(stream.synchronize())?;
    let _backlog = relay.send(&stream)?;
    relay.receive(&stream)?;
    event.record(&stream)?;
    wait(&event)?;
    let arrived = relay.has_arrived(Requirement::Events, "before an event, once it was reported complete");
    stream.synchronize()?;
    arrived
}

fn wait(session: &mut Session, relay: &Relay, reuse: bool) -> Result<(), Stop> {
    let [sender, receiver, idle] = [(); 3].map(|()| session.context.with_new_stream());
    let (sender, receiver, idle) = (sender?, receiver?, idle?);
    let event = Event::new(session.context.device())?;
    let _backlog = relay.send(&sender)?;
    event.record(&sender)?;
    event.hold_back(&receiver)?;
    if reuse {
        // The wait is for the work that the event stood for at the time.
        event.record(&idle)?;
        drop(event);
    }
    relay.receive(&receiver)?;
    receiver.synchronize().and(sender.synchronize()).and(idle.synchronize())?;
    relay.has_arrived(Requirement::EventWait, "on a stream that waited for the first two")
}

fn elapsed(session: &mut Session, _: Relay) -> Result<(), Stop> {
    const PAUSE: Duration = Duration::from_millis(20);
    let (context, began) = (&session.context, Instant::now());
    let (start, end) = (Event::new(context.device())?, Event::new(context.device())?);
    start.record(context).and(context.synchronize())?;
    std::thread::sleep(PAUSE);
    end.record(context)?;
    let seconds = match start.seconds_until(&end) {
        Err(error) if error.status() == OPDOCK_UNSUPPORTED => return Err(Stop::Skipped(error.to_string())),
        seconds => seconds?,
    };
    let (least, most) = (PAUSE.as_secs_f64(), began.elapsed().as_secs_f64());
    let message = || format!("{seconds} s between two events, where the host saw {least} to {most} s");
    Ok(Requirement::Figures.unless((least / 2.0..most * 2.0).contains(&seconds), message)?)
}
