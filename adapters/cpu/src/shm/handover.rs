//! Set-up: the first rank makes the segment and hands its descriptor to the others over abstract Unix sockets.
//!
//! Ranks wait for each other only in the host's all-gather, which notices deaths and timeouts: the descriptor is
//! already queued on a rank's socket when it looks.

use super::presence::Presence;
use super::segment::{MAX_RANKS, PROTOCOL_VERSION, Segment};
use opdock_sdk::abi::{OPDOCK_PEER_FAILED, OPDOCK_VERSION_MISMATCH};
use opdock_sdk::{Error, Result, Setup, ensure};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

pub fn share_segment(setup: &Setup) -> Result<(Segment, Presence)> {
    let (rank, size) = (setup.rank(), setup.size());
    ensure!(size <= MAX_RANKS, "shared memory joins at most {MAX_RANKS} ranks on a host, not {size}");

    let door = Door::open().map_err(|cause| Error::system("cannot listen on a Unix socket", cause));
    let name = door.as_ref().map_or(0, |door| door.name);
    let (door, names) = agree(setup, door, name)?;

    // Socket names are public. The token is not, so it tells the first rank's connection from a stray one.
    let made = if rank == 0 { make_and_send(setup, &names).map(Some) } else { Ok(None) };
    let token = if let Ok(Some((_, token))) = made { token } else { 0 };
    let (made, tokens) = agree(setup, made, token)?;

    let file = match made {
        Some((file, _)) => Ok(file),
        None => door.receive(tokens[0]).map_err(|cause| Error::system("cannot receive the shared memory", cause)),
    };
    let joined = file.and_then(|file| Ok((Segment::map(&file, size)?, Presence::announce(file, tokens[0], rank)?)));
    Ok(agree(setup, joined, 0)?.0)
}

/// Gathers every rank's `value`, or fails on all ranks if the `outcome` of any is a failure.
fn agree<T>(setup: &Setup, outcome: Result<T>, value: u128) -> Result<(T, Vec<u128>)> {
    /// This size, and the version at the start, stay the same in every release.
    const RECORD_BYTES: usize = 256;
    let problem = outcome.as_ref().err().map_or("", Error::message);
    let mut record = [&PROTOCOL_VERSION.to_ne_bytes()[..], &value.to_ne_bytes(), problem.as_bytes()].concat();
    record.resize(RECORD_BYTES, 0);
    let records = setup.all_gather(&record);
    let (outcome, records) = (outcome?, records?);

    let mut values = Vec::with_capacity(setup.size());
    for (record, name) in records.chunks(RECORD_BYTES).zip(setup.group_ranks()) {
        let Some((value, problem)) =
            record.strip_prefix(&PROTOCOL_VERSION.to_ne_bytes()).and_then(<[u8]>::split_first_chunk)
        else {
            let message = format!("rank {name} runs a release of opdock with another shared-memory protocol");
            return Err(Error::new(OPDOCK_VERSION_MISMATCH, message));
        };
        if problem[0] != 0 {
            let problem = String::from_utf8_lossy(problem);
            return Err(Error::new(OPDOCK_PEER_FAILED, format!("rank {name} failed: {}", problem.trim_matches('\0'))));
        }
        values.push(u128::from_ne_bytes(*value));
    }
    Ok((outcome, values))
}

fn make_and_send(setup: &Setup, names: &[u128]) -> Result<(File, u128)> {
    let file = Segment::create_file(setup.size())?;
    let token = random().map_err(|cause| Error::system("cannot draw a random number", cause))?;
    for (&name, rank) in names.iter().zip(setup.group_ranks()).skip(1) {
        send(name, token, &file)
            .map_err(|cause| Error::system(format_args!("cannot pass the shared memory to rank {rank}"), cause))?;
    }
    Ok((file, token))
}

/// The socket on which a rank is given the segment.
struct Door {
    name: u128,
    listener: UnixListener,
}

impl Door {
    fn open() -> io::Result<Self> {
        let name = random()?;
        let listener = UnixListener::bind_addr(&address(name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self { name, listener })
    }

    /// The file that came with `token`. Other connections are dropped.
    fn receive(&self, token: u128) -> io::Result<File> {
        loop {
            let (stream, _) = self.listener.accept()?;
            if require_same_user(&stream).is_err() {
                continue;
            }
            let mut parcel = Parcel::new(0, -1);
            let flags = libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC;
            // SAFETY: the message points to buffers of the lengths that it states.
            let received = parcel.transfer(|message| unsafe { libc::recvmsg(stream.as_raw_fd(), message, flags) });
            // SAFETY: the kernel made this descriptor for us.
            let file = (parcel.descriptor >= 0).then(|| unsafe { File::from_raw_fd(parcel.descriptor) });
            if received.is_ok() && parcel.token == token {
                // The kernel drops a descriptor for which the process has no room.
                return file.ok_or_else(|| io::Error::from_raw_os_error(libc::EMFILE));
            }
        }
    }
}

fn send(name: u128, token: u128, file: &File) -> io::Result<()> {
    let stream = UnixStream::connect_addr(&address(name)?)?;
    require_same_user(&stream)?;
    // SAFETY: the message points to buffers of the lengths that it states.
    let send = |message: &mut _| unsafe { libc::sendmsg(stream.as_raw_fd(), message, libc::MSG_NOSIGNAL) };
    Parcel::new(token, file.as_raw_fd()).transfer(send)
}

/// A token, and the control message that carries one descriptor with it.
#[repr(C)]
struct Parcel {
    token: u128,
    control: libc::cmsghdr,
    descriptor: RawFd,
}

impl Parcel {
    /// Without padding, in which the kernel would fit a second descriptor.
    const CONTROL_BYTES: usize = size_of::<libc::cmsghdr>() + size_of::<RawFd>();

    fn new(token: u128, descriptor: RawFd) -> Self {
        // SAFETY: all fields are integers.
        let mut control: libc::cmsghdr = unsafe { std::mem::zeroed() };
        control.cmsg_len = Self::CONTROL_BYTES as _;
        control.cmsg_level = libc::SOL_SOCKET;
        control.cmsg_type = libc::SCM_RIGHTS;
        Self { token, control, descriptor }
    }

    fn transfer(&mut self, call: impl FnOnce(&mut libc::msghdr) -> isize) -> io::Result<()> {
        let parcel = std::ptr::from_mut(self);
        let mut data = libc::iovec { iov_base: parcel.cast(), iov_len: size_of::<u128>() };
        // SAFETY: all fields are integers or raw pointers.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        message.msg_iov = &mut data;
        message.msg_iovlen = 1;
        message.msg_control = parcel.wrapping_byte_add(std::mem::offset_of!(Self, control)).cast();
        message.msg_controllen = Self::CONTROL_BYTES as _;
        succeeded(call(&mut message) >= 0)
    }
}

fn require_same_user(stream: &UnixStream) -> io::Result<()> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (value, mut length) = ((&raw mut peer).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: `value` has room for `length` bytes.
    let status =
        unsafe { libc::getsockopt(stream.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut length) };
    succeeded(status == 0)?;
    // SAFETY: it takes no argument and cannot fail.
    let user = unsafe { libc::geteuid() };
    if peer.uid != user {
        return Err(io::Error::other(format!("it runs as user {}, and this rank as user {user}", peer.uid)));
    }
    Ok(())
}

fn address(name: u128) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("opdock-shm-{name:032x}"))
}

fn random() -> io::Result<u128> {
    let mut bytes = [0; 16];
    // SAFETY: the buffer has that length.
    succeeded(unsafe { libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) } == 16)?;
    Ok(u128::from_ne_bytes(bytes))
}

fn succeeded(success: bool) -> io::Result<()> {
    if success { Ok(()) } else { Err(io::Error::last_os_error()) }
}
