//! Finds a call's first bad offset or index on the device, and reports it at once or at the next wait.

use super::lookups::{Lookups, split_label};
use crate::runtime::{Context, NOTE_WORDS};
use opdock_sdk::compose::{Array, Combine, Pass, gather, scatter};
use opdock_sdk::embedding::Fault;
use opdock_sdk::ops::{OPDOCK_INDEX_ANY_ORDER, OPDOCK_INDEX_SKIP};
use opdock_sdk::program::{Expr, Number};
use opdock_sdk::{Address, Call, DType, Direction, Error, MemoryKind, Result, Transfer, View, try_filled};

// The words of a verdict, which is also a device's fault note.
const STAMP: i64 = 0;
/// The number of indices, or `PIECES`.
const END: i64 = 1;
/// Not 0 if an offset is bad. Then follow its position, its value and the offset before it.
const BAD_OFFSET: i64 = 2;
/// Not 0 if an index is bad. Then follow its position, its value, its table's rows and its label.
const BAD_INDEX: i64 = 6;

/// The `END` of a call that has pieces in place of bags.
pub const PIECES: i64 = -1;

/// The fault that a verdict holds, if any.
fn decode(words: &[i64; NOTE_WORDS]) -> Option<Error> {
    let end = words[END as usize];
    if let [(1..), position, value, previous, ..] = words[BAD_OFFSET as usize..] {
        return Some(Fault::Offset { position: position as usize, value, previous, end }.into());
    }
    let [(1..), position, value, rows, label, ..] = words[BAD_INDEX as usize..] else { return None };
    let position = position as usize;
    let (source, table) = split_label(label);
    if end == PIECES {
        return Some(Fault::Row { piece: source, position, value, table, rows }.into());
    }
    Some(Fault::Index { feature: source, position, value, table, rows }.into())
}

pub fn is_asynchronous(call: &Call) -> bool {
    Context::of(call).device.desc.stream_synchronize.is_some()
}

/// Waits for the stream, and gives the values of arrays of adjacent i64, one array after another.
pub fn read_words(call: &Call, arrays: &[Array]) -> Result<Vec<i64>> {
    let mut words = try_filled(0, arrays.iter().map(Array::len).sum::<i64>() as usize)?;
    let mut to = Address::of(words.as_mut_ptr());
    let transfers = arrays.iter().map(|array| {
        assert!(array.dtype() == DType::I64 && array.input().is_contiguous());
        let bytes = array.len() * size_of::<i64>() as i64;
        let transfer = Transfer { to, from: array.input().start(), bytes: bytes as u64, direction: Direction::ToHost };
        to = to.plus(bytes);
        transfer
    });
    // SAFETY: each copy is of one array, into its own part of `words`.
    unsafe { Context::of(call).copy_and_wait(transfers) }?;
    Ok(words)
}

/// A few words on the device that describe a call's first bad offset and first bad index.
pub struct Verdict<'a> {
    call: &'a Call,
    words: Array<'a>,
}

impl<'a> Verdict<'a> {
    /// Makes one with no fault so far. `end` is the number of indices, or `PIECES`.
    pub fn new(call: &'a Call, end: i64) -> Result<Self> {
        let words = Array::scratch(call, DType::I64, &[NOTE_WORDS as i64])?;
        let pass = Pass::new(call);
        let word = pass.position(0, 1);
        let stamp = pass.integer(Number::I64, Context::of(call).device.fault_note.stamp());
        let others = word.equal(END).select(pass.integer(Number::I64, end), 0_i64);
        pass.store(&words, word.equal(STAMP).select(stamp, others));
        pass.map()?;
        Ok(Self { call, words })
    }

    fn word(&self, word: i64) -> Array<'a> {
        self.words.narrow(0, word, 1)
    }

    /// Sets the word `flag` if any of `count` items is bad, and the words after it to the first such item's details.
    fn find_first(
        &self,
        flag: i64,
        count: i64,
        is_bad: impl for<'p> Fn(&'p Pass<'a>) -> Expr<'p>,
        details: impl for<'p> Fn(&'p Pass<'a>) -> Vec<Expr<'p>>,
    ) -> Result {
        if count == 0 {
            return Ok(());
        }
        let pass = Pass::new(self.call);
        pass.store(&self.word(flag), is_bad(&pass).select(pass.counter(count, &[-1]), 0_i64));
        pass.reduce(Combine::Max, &[0])?;

        let pass = Pass::new(self.call);
        let is_first = pass.counter(count, &[-1]).equal(pass.load(&self.word(flag)));
        for (word, detail) in (flag + 1..).zip(details(&pass)) {
            pass.store(&self.word(word), is_first.select(detail, 0_i64));
        }
        pass.reduce(Combine::Sum, &[0])
    }

    /// Notes the first bad offset. They must rise from 0 to `end`, the number of indices.
    /// `previous` has the offset before each, and 0 for the first.
    pub fn check_offsets(&self, offsets: &Array<'a>, previous: &Array<'a>, end: i64) -> Result {
        let count = offsets.size(0);
        self.find_first(
            BAD_OFFSET,
            count,
            |pass| {
                let offset = pass.load(offsets);
                let position = pass.position(0, 1);
                let end = pass.integer(Number::I64, end);
                let least = position.equal(pass.integer(Number::I64, count - 1)).select(end, pass.load(previous));
                offset.less(least) | offset.greater(position.greater(0_i64).select(end, 0_i64))
            },
            |pass| vec![pass.position(0, 1), pass.load(offsets), pass.load(previous)],
        )
    }

    pub fn check_indices(&self, lookups: &Lookups<'a>) -> Result {
        let details = [&lookups.positions, &lookups.indices, &lookups.origins.table_rows, &lookups.origins.labels];
        self.find_first(
            BAD_INDEX,
            lookups.len(),
            |pass| !lookups.load_is_valid(pass),
            |pass| details.iter().map(|detail| pass.load(detail)).collect(),
        )
    }

    pub fn load_is_bad<'p>(&self, pass: &'p Pass<'a>) -> Expr<'p> {
        (pass.load(&self.word(BAD_OFFSET)) | pass.load(&self.word(BAD_INDEX))).greater(0_i64)
    }

    /// Waits for the stream, and gives the fault, or else the values of `more` as `read_words` does.
    pub fn report_now(&self, more: &[Array<'a>]) -> Result<Vec<i64>> {
        let mut words = read_words(self.call, &[std::slice::from_ref(&self.words), more].concat())?;
        match words.first_chunk().and_then(decode) {
            Some(fault) => Err(fault),
            None => Ok(words.split_off(NOTE_WORDS)),
        }
    }

    /// Reports a fault without waiting: at once on a synchronous device, and otherwise at the next wait.
    /// The call then goes on, and must let `load_is_bad` stop its updates.
    pub fn report(&self) -> Result {
        if !is_asynchronous(self.call) {
            return self.report_now(&[]).map(drop);
        }
        let Context { device, stream, .. } = Context::of(self.call);
        let allocate = |bytes| device.allocate(bytes, size_of::<i64>() as u64, MemoryKind::Device, stream);
        let address = device.fault_note.address(allocate, |words| Some(decode(words)?.context("an embedding call")))?;
        // SAFETY: the note is permanent, and has this many words.
        let note = unsafe { View::new(device.location, address, DType::I64, &[1, NOTE_WORDS as i64], None) };

        // Both flags are used as indices into something of size 1, so a true one is out of range. For a bad call, the
        // scatter then copies the words to the note, and the gather raises the fault that has the next wait read it.
        let scratch = Array::scratch(self.call, DType::I64, &[3, 1])?;
        let [is_good, is_bad, unused] = [0, 1, 2].map(|row| scratch.select(0, row));
        let pass = Pass::new(self.call);
        let has_fault = self.load_is_bad(&pass);
        pass.store(&is_bad, has_fault);
        pass.store(&is_good, !has_fault);
        pass.map()?;
        let flags = OPDOCK_INDEX_SKIP | OPDOCK_INDEX_ANY_ORDER;
        scatter(self.call, &Array::of_output(&note), &self.words, &[&is_good], None, flags)?;
        gather(self.call, &unused, &self.word(END).unsqueeze(0), &[&is_bad], 0)
    }
}
