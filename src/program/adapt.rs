//! A program in a form that a kernel can take, remembered for each set of opcodes.

use super::rewrite::rewrite;
use super::split::{Steps, split};
use super::table::create;
use opdock_sdk::abi::OPDOCK_MAX_INSTRUCTIONS;
use opdock_sdk::fork::Mutex;
use opdock_sdk::program::{Instruction, Opcode, Opcodes, Program};
use opdock_sdk::{Abilities, Error, Result};
use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

/// Rewriting can make a program a hundred times as long. With more steps than this in all, the cache starts again.
const MAX_STEPS_KEPT: usize = 1 << 20;

#[derive(Clone)]
pub enum Adapted {
    Whole(&'static Program),
    /// For a kernel that takes single steps, and for any other if the rewritten program is past the limit.
    Split(Arc<Steps>),
}

#[derive(Default)]
struct Cache {
    /// With the opcodes that the result needs, which may include basic ones that the kernel lacks.
    by_id: HashMap<(usize, Abilities), (Adapted, Opcodes)>,
    steps_kept: usize,
}

static CACHE: LazyLock<Mutex<Cache>> = LazyLock::new(|| Mutex::new(Cache::default()));

/// Whether a kernel can be given `program` as it is.
#[inline]
pub fn suits(program: &Program, abilities: Abilities) -> bool {
    !abilities.single_steps && abilities.opcodes.has_all(program.opcodes())
}

/// Declines if the kernel lacks a basic instruction that is needed.
pub fn adapt(program: &Program, abilities: Abilities) -> Result<Adapted> {
    let key = (program.id(), abilities);
    let known = CACHE.lock().by_id.get(&key).cloned();
    let (adapted, needed) = match known {
        Some(known) => known,
        None => {
            let made = adapt_anew(program, abilities)?;
            CACHE.lock().remember(key, made.clone());
            made
        }
    };
    require(needed, abilities.opcodes)?;
    Ok(adapted)
}

/// Declines unless a kernel has all of the `needed` opcodes.
pub fn require(needed: Opcodes, available: Opcodes) -> Result {
    match missing(needed, available) {
        Some(names) => Err(Error::unsupported(format!("it lacks the instructions {names}"))),
        None => Ok(()),
    }
}

/// The names of the `needed` opcodes that are not available, if there are any.
pub fn missing(needed: Opcodes, available: Opcodes) -> Option<String> {
    if available.has_all(needed) {
        return None;
    }
    let is_missing = |opcode: &&Opcode| needed.has(**opcode) && !available.has(**opcode);
    let names = Vec::from_iter(Opcode::ALL.iter().filter(is_missing).map(|opcode| opcode.name()));
    Some(names.join(", "))
}

fn adapt_anew(program: &Program, abilities: Abilities) -> Result<(Adapted, Opcodes)> {
    let instructions = rewrite(program.instructions().collect(), abilities.opcodes);
    if abilities.single_steps || instructions.len() > OPDOCK_MAX_INSTRUCTIONS as usize {
        let steps = split(&instructions)?;
        let needed = steps.steps.iter().fold(0, |set, step| set | step.program.opcodes().0);
        return Ok((Adapted::Split(Arc::new(steps)), Opcodes(needed)));
    }
    let whole = create(&Vec::from_iter(instructions.iter().map(Instruction::raw)))?;
    Ok((Adapted::Whole(whole), whole.opcodes()))
}

impl Cache {
    fn remember(&mut self, key: (usize, Abilities), entry: (Adapted, Opcodes)) {
        if self.steps_kept > MAX_STEPS_KEPT {
            *self = Self::default();
        }
        if let Adapted::Split(split) = &entry.0 {
            self.steps_kept += split.steps.len();
        }
        self.by_id.insert(key, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use opdock_sdk::abi::OPDOCK_UNSUPPORTED;
    use opdock_sdk::program::{Builder, Element};

    /// `lgamma` applied `count` times.
    fn nested(count: usize) -> &'static Program {
        let builder = Builder::default();
        builder.store(0, Element::F32, (0..count).fold(builder.load(0, Element::F32), |x, _| x.lgamma()));
        create(&builder.finish()).unwrap()
    }

    #[test]
    fn a_missing_basic_instruction_is_named_even_if_only_a_rewrite_needs_it() {
        for single_steps in [false, true] {
            let opcodes = Opcodes::BASIC.without(Opcode::Sin).without(Opcode::Cos);
            let error = adapt(nested(1), Abilities { opcodes, single_steps }).err().unwrap();
            assert_eq!((error.status(), error.message()), (OPDOCK_UNSUPPORTED, "it lacks the instructions sin"));
        }
    }

    #[test]
    fn a_program_that_outgrows_the_limit_is_split_once() {
        let basic = Abilities { opcodes: Opcodes::BASIC, single_steps: false };
        assert!(matches!(adapt(nested(2), basic), Ok(Adapted::Whole(_))));
        let twice = [(); 2].map(|()| adapt(nested(50), basic).unwrap());
        assert!(matches!(&twice, [Adapted::Split(first), Adapted::Split(second)] if Arc::ptr_eq(first, second)));
    }
}
