//! Set-up: the first rank makes the segment and hands its descriptor to the others over abstract Unix sockets.
//!
//! Ranks wait for each other only in the host's all-gather, which notices deaths and timeouts: the descriptor is
//! already queued on a rank's socket when it looks.

use super::liveness::Liveness;
use super::member::Member;
use super::segment::{MAX_RANKS, PROTOCOL_VERSION, REVISION, Segment};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use opdock_sdk::abi::{OPDOCK_PEER_FAILED, OPDOCK_VERSION_MISMATCH};
use opdock_sdk::fork::CloseOnFork;
use opdock_sdk::{Error, Result, Setup, ensure};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

/// The size of what each rank says in a round. It stays the same in every release, as does the version at its start.
const RECORD_BYTES: usize = 256;
const ONE_DESCRIPTOR_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// Shares a new segment among the ranks of `setup`.
pub fn join(setup: &Setup) -> Result<Member> {
    let size = setup.size();
    ensure!(size <= MAX_RANKS, "shared memory joins at most {MAX_RANKS} ranks on a host, not {size}");

    let listener = Listener::open().map_err(|cause| Error::system("cannot listen on a Unix socket", cause));
    let own_name = listener.as_ref().map_or(0, |listener| listener.name);
    let (listener, names) = agree(setup, listener, own_name)?;

    // Socket names are public. The token is not, so it tells the first rank's connection from a stray one.
    let (file, token) = if setup.rank() == 0 {
        let token = random().map_err(|cause| Error::system("cannot draw a random number", cause));
        let own_token = *token.as_ref().unwrap_or(&0);
        let sent = token.and_then(|token| create_and_send(setup, &names, token));
        (agree(setup, sent, own_token)?.0, own_token)
    } else {
        let token = agree(setup, Ok(()), 0)?.1[0];
        (listener.receive(token).map_err(|cause| Error::system("cannot receive the shared memory", cause)), token)
    };

    let joined = file.and_then(|file| Ok((Segment::map(&file, size)?, Liveness::announce(file, token, setup.rank())?)));
    let ((segment, liveness), revisions) = agree(setup, joined, REVISION)?;
    let revision = revisions.into_iter().fold(REVISION, u128::min);
    Ok(Member::new(setup.rank(), setup.group_ranks(), segment, liveness, revision))
}

/// Gathers every rank's `value`, or fails on all ranks if the `outcome` of any is a failure.
fn agree<T>(setup: &Setup, outcome: Result<T>, value: u128) -> Result<(T, Vec<u128>)> {
    let records = setup.all_gather(&write_record(value, outcome.as_ref().err()));
    let outcome = outcome?;
    let records = records?;
    let values = records.chunks(RECORD_BYTES).zip(setup.group_ranks()).map(|(record, &rank)| read_record(record, rank));
    Ok((outcome, values.collect::<Result<_>>()?))
}

fn write_record(value: u128, failure: Option<&Error>) -> Vec<u8> {
    let problem = failure.map_or("", Error::message);
    let mut record = [&PROTOCOL_VERSION.to_ne_bytes()[..], &value.to_ne_bytes(), problem.as_bytes()].concat();
    record.resize(RECORD_BYTES, 0);
    record
}

/// The value that `rank` gave, or its failure as a peer's.
fn read_record(record: &[u8], rank: i64) -> Result<u128> {
    let body = record.strip_prefix(&PROTOCOL_VERSION.to_ne_bytes());
    let Some((value, problem)) = body.and_then(<[u8]>::split_first_chunk) else {
        let message = format!("rank {rank} runs a release of opdock with another shared-memory protocol");
        return Err(Error::new(OPDOCK_VERSION_MISMATCH, message));
    };
    match String::from_utf8_lossy(problem).trim_matches('\0') {
        "" => Ok(u128::from_ne_bytes(*value)),
        problem => Err(Error::new(OPDOCK_PEER_FAILED, format!("rank {rank} failed: {problem}"))),
    }
}

/// Makes the segment's file, and queues it on every other rank's listener.
///
/// The inner error is that of a rank which has gone. It is kept for the last round, since by then the host's
/// all-gather has usually said what became of that rank.
fn create_and_send(setup: &Setup, names: &[u128], token: u128) -> Result<Result<File>> {
    let file = Segment::create_file(setup.size())?;
    let mut gone = None;
    for (&name, rank) in names.iter().zip(setup.group_ranks()).skip(1) {
        match send(name, token, &file) {
            Ok(()) => {}
            Err(cause) if is_hang_up(&cause) => {
                let message = format!("rank {rank} went away before it had the shared memory: {cause}");
                gone.get_or_insert(Error::new(OPDOCK_PEER_FAILED, message));
            }
            Err(cause) => {
                return Err(Error::system(format_args!("cannot pass the shared memory to rank {rank}"), cause));
            }
        }
    }
    Ok(gone.map_or(Ok(file), Err))
}

fn is_hang_up(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)
}

/// The socket on which a rank is given the segment.
struct Listener {
    name: u128,
    socket: CloseOnFork<UnixListener>,
}

impl Listener {
    fn open() -> io::Result<Self> {
        let name = random()?;
        let address = SocketAddr::from_abstract_name(abstract_name(name))?;
        let socket = CloseOnFork::open(|| UnixListener::bind_addr(&address))?;
        socket.set_nonblocking(true)?;
        Ok(Self { name, socket })
    }

    /// The file that came with `token`. Other connections are dropped.
    fn receive(&self, token: u128) -> io::Result<File> {
        loop {
            let stream = CloseOnFork::open(|| self.socket.accept().map(|(stream, _)| stream))?;
            if require_same_user(&stream).is_err() {
                continue;
            }
            if let Ok((their_token, descriptor)) = receive(&stream)
                && their_token == token
            {
                // The kernel drops a descriptor for which the process has no room.
                return Ok(descriptor.ok_or(Errno::MFILE)?.into());
            }
        }
    }
}

/// The token that waits on `stream`, and the first descriptor that came with it. Any others are closed.
fn receive(stream: impl AsFd) -> io::Result<(u128, Option<OwnedFd>)> {
    let mut token = [0; size_of::<u128>()];
    let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    net::recvmsg(stream, &mut [IoSliceMut::new(&mut token)], &mut control, flags)?;
    let mut descriptors = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            descriptors.extend(rights);
        }
    }
    Ok((u128::from_ne_bytes(token), descriptors.into_iter().next()))
}

fn send(name: u128, token: u128, file: &File) -> io::Result<()> {
    // Opened before it connects, since connecting may block.
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    let stream = CloseOnFork::open(open)?;
    let address = SocketAddrUnix::new_abstract_name(abstract_name(name).as_bytes())?;
    rustix::io::retry_on_intr(|| net::connect(&stream, &address))?;
    require_same_user(&stream)?;
    let descriptors = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); ONE_DESCRIPTOR_BYTES];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    net::sendmsg(&stream, &[IoSlice::new(&token.to_ne_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

fn require_same_user(stream: &impl AsFd) -> io::Result<()> {
    // Not rustix's, whose type cannot hold the pid 0 of a peer in another pid namespace.
    let peer = getsockopt(stream, PeerCredentials)?.uid();
    let own = rustix::process::geteuid().as_raw();
    if peer != own {
        return Err(io::Error::other(format!("it runs as user {peer}, and this rank as user {own}")));
    }
    Ok(())
}

fn abstract_name(name: u128) -> String {
    format!("opdock-shm-{name:032x}")
}

fn random() -> io::Result<u128> {
    let mut bytes = [0; size_of::<u128>()];
    // The kernel never cuts so short a request.
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(u128::from_ne_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    #[test]
    fn only_the_file_that_comes_with_the_token_is_taken() {
        let listener = Listener::open().unwrap();
        send(listener.name, 7, &Segment::create_file(1).unwrap()).unwrap();
        let file = Segment::create_file(2).unwrap();
        send(listener.name, 8, &file).unwrap();
        assert_eq!(listener.receive(8).unwrap().metadata().unwrap().len(), file.metadata().unwrap().len());
        assert_eq!(listener.receive(7).unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    #[test]
    fn a_forked_child_does_not_keep_the_listener() {
        let listener = Listener::open().unwrap();
        let name = listener.name;
        let (mut parents_end, childs_end) = UnixStream::pair().unwrap();
        // SAFETY: the child makes only system calls, until it is killed.
        let child = unsafe { libc::fork() };
        if child == 0 {
            _ = rustix::io::write(&childs_end, &[0]);
            loop {
                _ = rustix::io::read(&childs_end, &mut [0]);
            }
        }
        parents_end.read_exact(&mut [0]).unwrap();
        drop(listener);
        let sent = send(name, 0, &Segment::create_file(1).unwrap());
        let child = rustix::process::Pid::from_raw(child).unwrap();
        rustix::process::kill_process(child, rustix::process::Signal::KILL).unwrap();
        rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty()).unwrap();
        assert!(is_hang_up(&sent.unwrap_err()));
    }

    #[test]
    fn a_record_names_the_rank_that_failed() {
        assert_eq!(read_record(&write_record(5, None), 3).unwrap(), 5);
        let failure = Error::system("cannot listen", Errno::MFILE.into());
        let seen = read_record(&write_record(0, Some(&failure)), 3).unwrap_err();
        assert_eq!((seen.status(), seen.message()), (OPDOCK_PEER_FAILED, &*format!("rank 3 failed: {failure}")));
        assert_eq!(read_record(&[9; RECORD_BYTES], 3).unwrap_err().status(), OPDOCK_VERSION_MISMATCH);
    }
}
