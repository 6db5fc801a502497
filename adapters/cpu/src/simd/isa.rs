//! Which instruction set this process uses.

use super::portable::Portable;
use super::vector::{Kernel, Simd};
use opdock_sdk::{Error, Result};
use std::sync::LazyLock;

const VARIABLE: &str = "OPDOCK_CPU_ISA";

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Isa(Level);

#[derive(Clone, Copy)]
enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    Portable,
}

static CHOSEN: LazyLock<Result<Isa>> =
    LazyLock::new(|| Isa::named(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy()));

impl Isa {
    /// The best one, or the one that `OPDOCK_CPU_ISA` names.
    pub fn chosen() -> Result<Self> {
        CHOSEN.clone()
    }

    /// Best first.
    pub(super) fn available() -> Vec<Self> {
        let levels = [
            #[cfg(target_arch = "x86_64")]
            super::avx512::is_available().then_some(Level::Avx512),
            #[cfg(target_arch = "x86_64")]
            super::avx2::is_available().then_some(Level::Avx2),
            Some(Level::Portable),
        ];
        levels.into_iter().flatten().map(Self).collect()
    }

    fn named(name: &str) -> Result<Self> {
        let wanted = name.trim().to_ascii_lowercase().replace('-', "");
        let available = Self::available();
        available.iter().copied().find(|isa| wanted.is_empty() || isa.name() == wanted).ok_or_else(|| {
            let names = available.iter().map(|isa| isa.name()).collect::<Vec<_>>().join(", ");
            Error::invalid(format!("{VARIABLE}: expected one that this processor has ({names}), got {name:?}"))
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => "avx512",
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => "avx2",
            Level::Portable => "portable",
        }
    }

    #[inline]
    pub(super) fn run<K: Kernel>(self, kernel: K) -> K::Output {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: an `Isa` is made only for what the processor has.
            Level::Avx512 => unsafe { super::avx512::run(kernel) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: as above.
            Level::Avx2 => unsafe { super::avx2::run(kernel) },
            Level::Portable => run_portable(kernel),
        }
    }
}

#[inline(never)]
fn run_portable<K: Kernel>(kernel: K) -> K::Output {
    kernel.run::<Portable>()
}

/// Runs `kernel` with the chosen instruction set, at the cost of one call.
#[inline]
pub fn run<K: Kernel>(kernel: K) -> K::Output {
    #[cfg(test)]
    if let Some(isa) = UNDER_TEST.get() {
        return isa.run(kernel);
    }
    CHOSEN.as_ref().expect("the adapter registers no kernel after a bad choice").run(kernel)
}

/// Runs plain Rust with the chosen instruction set, for the compiler to vectorise. Mark `work` as `#[inline(always)]`.
#[inline]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    struct Plain<F>(F);

    impl<R, F: FnOnce() -> R> Kernel for Plain<F> {
        type Output = R;

        #[inline(always)]
        fn run<S: Simd>(self) -> R {
            self.0()
        }
    }
    run(Plain(work))
}

#[cfg(test)]
thread_local!(static UNDER_TEST: std::cell::Cell<Option<Isa>> = const { std::cell::Cell::new(None) });

/// Calls `test` with the name of each instruction set that this processor has, while `run` on this thread uses it.
#[cfg(test)]
pub fn for_each_isa(mut test: impl FnMut(&str)) {
    for isa in Isa::available() {
        UNDER_TEST.set(Some(isa));
        test(isa.name());
    }
    UNDER_TEST.set(None);
}
