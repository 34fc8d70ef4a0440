//! Descriptors that a client sends along with its first bytes.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::{io, mem};

use tokio::io::Interest;
use tokio::net::UnixStream;

/// Reads into `buffer`, as `read` would. The kernel closes the descriptors beyond the few that there is room for.
pub async fn receive(stream: &UnixStream, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    stream.async_io(Interest::READABLE, || receive_now(stream.as_raw_fd(), buffer)).await
}

fn receive_now(socket: RawFd, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    let mut data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let mut control = [0_u64; 3];
    // SAFETY: all zeros are a valid `msghdr`, and its buffers outlive the call. The kernel writes at most one header
    // into the aligned `control`, with a length that stays within it, and the descriptors after it are new and ours.
    unsafe {
        let mut message: libc::msghdr = mem::zeroed();
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
        let count = usize::try_from(libc::recvmsg(socket, &raw mut message, libc::MSG_CMSG_CLOEXEC));
        let count = count.map_err(|_| io::Error::last_os_error())?;
        let header = libc::CMSG_FIRSTHDR(&raw const message).as_ref();
        let Some(header) = header.filter(|it| (it.cmsg_level, it.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS))
        else {
            return Ok((count, Vec::new()));
        };
        #[allow(clippy::unnecessary_cast, reason = "with musl the length has 32 bits")]
        let sent = (header.cmsg_len as usize - libc::CMSG_LEN(0) as usize) / size_of::<RawFd>();
        let first = libc::CMSG_DATA(control.as_ptr().cast()).cast::<RawFd>();
        Ok((count, (0..sent).map(|at| OwnedFd::from_raw_fd(first.add(at).read_unaligned())).collect()))
    }
}
