//! The opdock adapter for acme. It starts as a chip that shares the host's memory: put your driver's calls in `Chip`,
//! then add kernels. What has no kernel runs on the host.

//# with primitives
mod interpreter;
mod primitives;
mod value;

//# always
use opdock_sdk::abi::*;
//# with primitives
use opdock_sdk::{Device, DeviceInfo, Error, MemoryKind, Native, Registrar, Result, StreamHandle, Transfer};
//# without primitives
use opdock_sdk::ops::*;
use opdock_sdk::{
    Call, DType, Device, DeviceInfo, Error, MemoryKind, Native, Registrar, Result, StreamHandle, Tensor, Transfer,
};
//# always

opdock_sdk::export_adapter!("acme", register);

fn register(registrar: &mut Registrar) -> Result {
    // Leave the flag out if `allocate` gives handles.
    let flags = OPDOCK_DEVICE_FLAT_ADDRESSES;
    let info = DeviceInfo { kind: "acme", description: "acme accelerator", flags, ..Default::default() };
    registrar.device(info, Chip)?;
//# with primitives
    primitives::register(registrar, "acme")
//# without primitives
    registrar.kernel::<BatchNormElemt>("acme", batch_norm_elemt)
//# always
}

//# without primitives
/// output = weight * (input - mean) * invstd + bias. opdock has already checked the shapes and the dtypes.
fn batch_norm_elemt(call: &Call, args: &opdock_batch_norm_elemt_args) -> Result {
    // Decline before writing anything, and the host runs the call instead.
    if args.input.dtype() != DType::F32 {
        return Err(Error::unsupported("acme computes only in f32"));
    }
    // `read` and `write` copy through the host. To launch on the chip, pass on each tensor's address and strides.
    let shape = args.input.shape();
    let (channels, inner) = (shape[1] as usize, shape[2..].iter().product::<i64>() as usize);
    let read_or = |tensor: Option<&Tensor>, absent| tensor.map_or(Ok(vec![absent; channels]), |it| call.read(it));
    let (weight, bias) = (read_or(args.weight, 1.0)?, read_or(args.bias, 0.0)?);
    let (mean, invstd) = (call.read(args.mean)?, call.read(args.invstd)?);
    let mut values = call.read(args.input)?;
    for (index, value) in values.iter_mut().enumerate() {
        let channel = index / inner % channels;
        *value = weight[channel] * (*value - mean[channel]) * invstd[channel] + bias[channel];
    }
    call.write(args.output, &values)
}

//# always
/// The device. A kernel reaches it with `call.try_device::<Chip>()`.
struct Chip;

// These stand in for the driver.
unsafe extern "C" {
    fn posix_memalign(out: *mut Native, alignment: u64, bytes: u64) -> i32;
    fn free(base: Native);
}

// SAFETY: each allocation is a block of its own, of the size and alignment asked for.
unsafe impl Device for Chip {
    fn allocate(&self, bytes: u64, alignment: u64, _memory: MemoryKind, _stream: StreamHandle) -> Result<Native> {
        let mut base = std::ptr::null_mut();
        // SAFETY: `base` is writable.
        match unsafe { posix_memalign(&mut base, alignment.max(64), bytes) } {
            0 => Ok(base),
            _ => Err(Error::new(OPDOCK_OUT_OF_MEMORY, format!("acme cannot allocate {bytes} bytes"))),
        }
    }

    unsafe fn free(&self, base: Native, _memory: MemoryKind, _stream: StreamHandle) -> Result {
        // SAFETY: `base` came from `allocate`.
        unsafe { free(base) };
        Ok(())
    }

    unsafe fn copy(&self, transfer: Transfer, _stream: StreamHandle) -> Result {
        let Transfer { to, from, bytes, direction: _ } = transfer;
        // SAFETY: opdock vouches for both ranges.
        unsafe { to.flat::<u8>().copy_from(from.flat(), bytes as usize) };
        Ok(())
    }
}
