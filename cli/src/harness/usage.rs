//! The cases that every operator shares: the ways in which a program lays out its tensors, and makes its calls.

use super::backlog::Backlog;
use super::budget::Budget;
use super::race::{Calls, race};
use super::requirement::{Failure, Requirement};
use super::sample::{MakeTrial, NativeCall, Sample};
use super::session::{Session, Stop};
use super::suite::Suite;
use super::trial::{Placement, Trial, TrialCalls};
use crate::client::{Buffer, Context, DType, Event, Feature, Result};
use fastrand::Rng;
use opdock_sdk::abi::OPDOCK_OUT_OF_RANGE;
use std::time::Duration;

/// A case that makes calls like one that the device is known to get right.
type Body = fn(&mut Session, &Subject) -> Result<(), Stop>;

struct Subject<'a> {
    make: &'a dyn Fn(Sample, &mut Rng) -> Trial,
    call: NativeCall,
}

impl Suite {
    /// Adds the cases that every operator shares, as `OP/DTYPE/LAYOUT` and `OP/USAGE`. A layout that the operator has
    /// already added a case for keeps that one.
    pub fn add_operator(&mut self, op: &str, dtypes: &[DType], make: impl MakeTrial) {
        for &dtype in dtypes {
            let odd = Sample::new(dtype);
            let round = odd.with_round_sizes();
            let layouts: [(Sample, &'static [Placement]); 6] = [
                (odd, &[Placement::Contiguous, Placement::ChannelsLast, Placement::InPlace]),
                (odd, &[Placement::Sliced]),
                (odd, &[Placement::Transposed]),
                (odd, &[Placement::Flipped]),
                (odd, &[Placement::Queued]),
                (round, &[Placement::Misaligned]),
            ];
            for (sample, placements) in layouts {
                let name = format!("{op}/{dtype}/{}", placements[0].name());
                if self.cases.iter().rev().all(|case| case.name != name) {
                    self.add(name, move |session| {
                        make(sample, &mut session.random).run_all(session, placements.to_vec())
                    });
                }
            }
            self.add(format!("{op}/{dtype}/exact_fit"), move |session| {
                let trial = make(odd, &mut session.random);
                // A stray write is reported here, before it can reach what lies behind the allocation.
                trial.run(session, Placement::Contiguous)?;
                Ok(trial.run(session, Placement::ExactFit).map(drop)?)
            });
            self.add(format!("{op}/{dtype}/padded"), move |session| {
                make(round, &mut session.random).run_all(session, [Placement::Padded, Placement::PaddedChannelsLast])
            });
            self.add(format!("{op}/{dtype}/one_misaligned"), move |session| {
                let trial = make(round, &mut session.random);
                trial.run_all(session, trial.each_operand(Placement::OneMisaligned))
            });
            self.add(format!("{op}/{dtype}/one_sliced"), move |session| {
                let trial = make(round, &mut session.random);
                trial.run_all(session, trial.each_operand(Placement::OneSliced))
            });
        }
        let usages: [(&str, Body); 6] = [
            ("other_scalars", other_scalars),
            ("after_out_of_memory", after_out_of_memory),
            ("back_to_back", back_to_back),
            ("two_streams", two_streams),
            ("threads", threads),
            ("other_devices", other_devices),
        ];
        for (name, body) in usages {
            self.add(format!("{op}/{name}"), move |session| {
                match NativeCall::find(session, make, &[Placement::Contiguous, Placement::ChannelsLast])? {
                    Some(call) => body(session, &Subject { make: &make, call }),
                    None => Ok(()),
                }
            });
        }
    }

    /// Adds `OP/far_offset` and `OP/long_strides`, for a trial of a few f32 in which each dimension that matters has a
    /// size of 2. They find a field of a command that is too narrow.
    pub fn add_far(&mut self, op: &str, make: impl Fn(&mut Rng) -> Trial + Copy + 'static) {
        self.add(format!("{op}/far_offset"), move |session| make(&mut session.random).run_at_far_offsets(session));
        self.add(format!("{op}/long_strides"), move |session| make(&mut session.random).run_with_long_strides(session));
    }

    /// Adds a case that runs `body` only if the device has a kernel for a small call in this placement. `body` takes
    /// that call's dtype.
    pub fn add_if_native(
        &mut self,
        name: String,
        make: impl MakeTrial,
        placement: Placement,
        body: impl Fn(&mut Session, DType) -> Result<(), Stop> + 'static,
    ) {
        self.add(name, move |session| match NativeCall::find(session, make, &[placement])? {
            Some(call) => body(session, call.sample.dtype),
            None => Ok(()),
        });
    }

    /// As `add_if_native`, for a call that differs from the small one only in its size.
    pub fn add_large(
        &mut self,
        name: String,
        make: impl MakeTrial,
        placement: Placement,
        body: impl Fn(&mut Session, DType) -> Result<(), Stop> + 'static,
    ) {
        self.add_if_native(name, make, placement, move |session, dtype| {
            body(session, dtype).map_err(Stop::due_to_size)
        });
    }
}

impl Stop {
    /// Blames a failure on the size of a call, where a small one has passed.
    pub fn due_to_size(self) -> Self {
        match self {
            Self::Failed(failure) => Requirement::Large.blame("though a small call is right", failure).into(),
            Self::Skipped(reason) => Self::Skipped(reason),
        }
    }
}

impl Subject<'_> {
    /// With new data.
    fn trial(&self, session: &mut Session) -> Trial {
        (self.make)(self.call.sample, &mut session.random)
    }

    fn prepare<'a>(&self, trial: &'a Trial, stream: &Context, count: usize) -> Result<TrialCalls<'a>> {
        TrialCalls::prepare(trial, stream, None, self.call.placement, count)
    }
}

/// Finds a cached plan whose key lacks a scalar that it has built in.
fn other_scalars(session: &mut Session, subject: &Subject) -> Result<(), Stop> {
    let trial = (subject.make)(Sample { has_other_scalars: true, ..subject.call.sample }, &mut session.random);
    let blame =
        |failure| Requirement::EarlierCalls.blame("after a call of the same shapes with other scalars", failure);
    Ok(trial.run(session, subject.call.placement).map(drop).map_err(blame)?)
}

/// Finds a kernel that takes the driver's last error for its own.
fn after_out_of_memory(session: &mut Session, subject: &Subject) -> Result<(), Stop> {
    let trial = subject.trial(session);
    let mut calls = subject.prepare(&trial, &session.context, 1)?;
    drop(Buffer::new(&session.context, 1 << 60));
    let blame = |failure| Requirement::OutOfMemory.blame("after a failed allocation", failure);
    Ok(make_all(&mut calls, 1).and_then(|()| calls.verify()).map_err(blame)?)
}

/// Finds arguments that wait for their kernel in a buffer, or a ring of them, which a later call takes over.
fn back_to_back(session: &mut Session, subject: &Subject) -> Result<(), Stop> {
    session.needs(Feature::Asynchronous)?;
    let trial = subject.trial(session);
    let stream = session.context.with_new_stream()?;
    let backlog = Backlog::prepare(&stream)?;
    let budget = Budget::of_milliseconds(300);
    for count in [8, 64, 256, 1100] {
        let mut calls = subject.prepare(&trial, &stream, count)?;
        backlog.extend()?;
        let blame = |failure| Requirement::KernelOrder.blame(&format!("with {count} calls queued at once"), failure);
        make_all(&mut calls, count).and_then(|()| calls.verify()).map_err(blame)?;
        if budget.is_spent() {
            break;
        }
    }
    Ok(())
}

/// Finds a workspace that belongs to the device, where each stream needs its own.
fn two_streams(session: &mut Session, subject: &Subject) -> Result<(), Stop> {
    session.needs(Feature::Streams)?;
    let trials = [subject.trial(session), subject.trial(session)];
    let streams = [session.context.with_new_stream()?, session.context.with_new_stream()?];
    let backlogs = [Backlog::prepare(&streams[0])?, Backlog::prepare(&streams[1])?];
    let has_events = session.device().has(Feature::Events);
    let overlap = |count: usize| -> Result<(), Failure> {
        let mut first = subject.prepare(&trials[0], &streams[0], count)?;
        let mut second = subject.prepare(&trials[1], &streams[1], count)?;
        // Both streams stay busy while the calls are queued, and then start on them together.
        backlogs[0].extend()?;
        if has_events {
            streams[1].wait_for(&Event::recorded_on(&streams[0])?)?;
        } else {
            backlogs[1].extend()?;
        }
        for _ in 0..count {
            first.make_next()?;
            second.make_next()?;
        }
        // A device that runs work only when it is asked about it then takes the two streams in turn.
        if has_events {
            poll(&[&Event::recorded_on(&streams[0])?, &Event::recorded_on(&streams[1])?])?;
        }
        first.verify().and(second.verify())
    };
    let budget = Budget::of_milliseconds(200);
    for count in [4, 16, 32] {
        overlap(count)
            .map_err(|failure| Requirement::StreamsApart.blame("with calls on two streams at once", failure))?;
        if budget.is_spent() {
            break;
        }
    }
    Ok(())
}

/// Finds a kernel that needs its thread to have made another call first, and state that threads share without a lock.
fn threads(session: &mut Session, subject: &Subject) -> Result<(), Stop> {
    let trials = [subject.trial(session), subject.trial(session)];
    let mut calls = subject.prepare(&trials[0], &session.context, 1)?;
    let blame = |failure| Requirement::Threads.blame("as the first call of a new thread", failure);
    on_new_thread(|| make_all(&mut calls, 1)).and_then(|()| calls.verify()).map_err(blame)?;
    race(session, |thread, stream, count| subject.prepare(&trials[thread], stream, count))
}

/// Finds a program that was built for one device, and a launch on whichever device the thread used last.
fn other_devices(session: &mut Session, subject: &Subject) -> Result<(), Stop> {
    const ROUNDS: usize = 2;
    let mut contexts = session.other_devices()?;
    contexts.push(session.context.clone());
    let trials = Vec::from_iter(contexts.iter().map(|_| subject.trial(session)));
    let blame = |context: &Context, failure: Failure| {
        let circumstance = format!("on {}, after a call on another device", context.device().name);
        Requirement::OtherDevices.blame(&circumstance, failure)
    };
    let mut prepared = Vec::new();
    for (context, trial) in contexts.iter().zip(&trials) {
        prepared.push(subject.prepare(trial, context, ROUNDS).map_err(|error| blame(context, error.into()))?);
    }
    for _ in 0..ROUNDS {
        for (context, calls) in contexts.iter().zip(&mut prepared) {
            calls.make_next().map_err(|error| blame(context, error.into()))?;
        }
    }
    for (context, calls) in contexts.iter().zip(prepared) {
        calls.verify().map_err(|failure| blame(context, failure))?;
    }
    Ok(())
}

/// Finds an error flag that the next launch clears, and one that nothing clears. `bad` has an index out of range.
pub fn error_then_valid_call(session: &Session, bad: &Trial, valid: &Trial) -> Result<(), Stop> {
    session.needs(Feature::Asynchronous)?;
    bad.run(session, Placement::Contiguous)?;

    let stream = session.context.with_new_stream()?;
    let mut bad_call = TrialCalls::prepare(bad, &stream, None, Placement::Contiguous, 1)?;
    let mut valid_call = TrialCalls::prepare(valid, &stream, None, Placement::Contiguous, 1)?;
    let _backlog = Backlog::queue(&stream)?;
    let mut reports = 0;
    for outcome in [bad_call.make_next(), valid_call.make_next(), stream.synchronize()] {
        match outcome {
            Err(error) if error.status() == OPDOCK_OUT_OF_RANGE => reports += 1,
            outcome => outcome?,
        }
    }
    Requirement::ReportedOnce.unless(reports == 1, || {
        format!("a call with a bad index, a valid call and a wait gave OPDOCK_OUT_OF_RANGE {reports} times")
    })?;
    let blame = |failure| Requirement::ReportedOnce.blame("after a bad index had been reported", failure);
    stream.synchronize().map_err(|error| blame(error.into()))?;
    valid.run(session, Placement::Contiguous).map_err(blame)?;
    Ok(())
}

fn make_all(calls: &mut impl Calls, count: usize) -> Result<(), Failure> {
    Ok((0..count).try_for_each(|_| calls.make_next())?)
}

/// Runs `work` on a thread that has never called the adapter.
pub fn on_new_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(work).join().expect("the thread does not panic"))
}

/// Asks each event in turn, until all are done.
pub fn poll(events: &[&Event]) -> Result {
    loop {
        let mut are_all_done = true;
        for event in events {
            are_all_done &= event.is_done()?;
        }
        if are_all_done {
            return Ok(());
        }
        std::thread::sleep(Duration::from_micros(20));
    }
}

#[test]
fn one_trial_gives_an_operator_all_its_cases() {
    use super::trial::{Array, Expected};
    use crate::client::{Device, Member};
    // With a mean of 0 and an invstd of 1, the output is the input.
    let identity = |sample: Sample, random: &mut Rng| {
        let input = Array::uniform(random, sample.dtype, &[2, 3, 4], -1.0, 1.0);
        let expected = input.values.iter().map(|&value| Expected::exactly(value));
        let mut trial = Trial::new("batch_norm_elemt");
        trial.input("input", &input);
        trial.input("mean", &Array::vector(DType::F32, [0.0; 3]));
        trial.input("invstd", &Array::vector(DType::F32, [1.0; 3]));
        trial.output("output", sample.dtype, &input.shape, expected).may_alias("input", 0);
        trial
    };
    let mut suite = Suite::default();
    suite.add("identity/f32/sliced", |_| Err(Stop::Skipped("its own".into())));
    suite.add_operator("identity", &[DType::F32], identity);
    let alone = Member { job: 0, rank: 0, ranks: 1 };
    let mut session = Session::join(&Device::find("cpu").unwrap(), alone, Duration::from_secs(60)).unwrap();
    let mut skipped = Vec::new();
    for case in &suite.cases {
        match (case.body)(&mut session) {
            Ok(()) => {}
            Err(Stop::Skipped(_)) => skipped.push(case.name.as_str()),
            Err(Stop::Failed(failure)) => panic!("{}: {}", case.name, failure.message),
        }
    }
    assert_eq!(suite.cases.len(), 16);
    assert_eq!(
        skipped,
        ["identity/f32/sliced", "identity/back_to_back", "identity/two_streams", "identity/other_devices"]
    );
}
