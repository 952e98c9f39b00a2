//! Messages between a client and an instance.
//!
//! One starts with the version and the number of its parts, as 32-bit words, which carry any
//! descriptors. Each part has a 64-bit length. The first is JSON.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const VERSION: u32 = 1;
const MAX_PARTS: u32 = 1024;
const MAX_PART: u64 = 4 << 30;

/// A request or an answer.
#[allow(missing_docs)]
pub struct Message<T> {
    pub head: T,
    pub parts: Vec<Vec<u8>>,
    pub descriptors: Vec<OwnedFd>,
}

pub(crate) fn send(
    mut stream: &UnixStream,
    head: &impl Serialize,
    parts: &[&[u8]],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let (start, head) = ([VERSION, 1 + parts.len() as u32].map(u32::to_le_bytes), serde_json::to_vec(head)?);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(stream, &[IoSlice::new(start.as_flattened())], &mut control, SendFlags::NOSIGNAL)
    })?;
    [&&head[..]].into_iter().chain(parts).try_for_each(|part| {
        stream.write_all(&(part.len() as u64).to_le_bytes()).and_then(|()| stream.write_all(part))
    })
}

pub(crate) fn receive<T: DeserializeOwned>(mut stream: &UnixStream) -> io::Result<Message<T>> {
    let (mut start, mut space) = ([[0; 4]; 2], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(
            stream,
            &mut [IoSliceMut::new(start.as_flattened_mut())],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    })?;
    let rights = |message| {
        if let RecvAncillaryMessage::ScmRights(rights) = message { rights.collect() } else { Vec::new() }
    };
    let descriptors = control.drain().flat_map(rights).collect();
    stream.read_exact(&mut start.as_flattened_mut()[received.bytes..])?;
    let [VERSION, count @ 1..=MAX_PARTS] = start.map(u32::from_le_bytes) else {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it runs another version of uxdp"));
    };
    let mut next = || {
        let (mut len, mut part) = ([0; 8], Vec::new());
        stream.read_exact(&mut len)?;
        let read = stream.take(u64::from_le_bytes(len).min(MAX_PART)).read_to_end(&mut part)?;
        if read as u64 == u64::from_le_bytes(len) {
            Ok(part)
        } else {
            Err(io::Error::from(io::ErrorKind::UnexpectedEof))
        }
    };
    let head = serde_json::from_slice(&next()?)?;
    Ok(Message { head, parts: (1..count).map(|_| next()).collect::<io::Result<_>>()?, descriptors })
}
