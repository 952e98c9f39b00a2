//! Keeps a window of datagrams going to an echo server, and prints how many came back. With a rate
//! it sends that many a second, evenly, and waits for none.
//!
//! usage: udp_load ADDRESS:PORT PAYLOAD_BYTES SECONDS [RATE]

use std::io::{IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, sendmmsg};

const WINDOW: usize = 128;

/// Waits for one datagram, takes all that there are, and returns their number.
fn receive(socket: &UdpSocket, buffer: &mut [u8]) -> usize {
    let mut vector = IoSliceMut::new(buffer);
    // SAFETY: zeros are a valid header, and each then names the one live buffer.
    let count = unsafe {
        let mut headers = [std::mem::zeroed::<libc::mmsghdr>(); WINDOW];
        for header in &mut headers {
            (header.msg_hdr.msg_iov, header.msg_hdr.msg_iovlen) = ((&raw mut vector).cast(), 1);
        }
        libc::recvmmsg(
            socket.as_raw_fd(),
            headers.as_mut_ptr(),
            WINDOW as u32,
            libc::MSG_WAITFORONE,
            std::ptr::null_mut(),
        )
    };
    count.max(0) as usize
}

fn send_evenly(socket: &UdpSocket, payload: &[u8], length: Duration, rate: f64) -> std::io::Result<()> {
    let (began, mut sent) = (Instant::now(), 0.0);
    while let Some(time) = Some(began.elapsed()).filter(|time| *time < length) {
        if sent < rate * time.as_secs_f64() {
            socket.send(payload)?;
            sent += 1.0;
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, server, size, seconds, rate @ ..] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: udp_load ADDRESS:PORT PAYLOAD_BYTES SECONDS [RATE]".into());
    };
    let (socket, payload, length) =
        (UdpSocket::bind("0.0.0.0:0")?, vec![7; size.parse()?], Duration::from_secs(seconds.parse()?));
    socket.connect(server)?;
    if let [rate] = rate {
        return Ok(send_evenly(&socket, &payload, length, rate.parse()?)?);
    }
    socket.set_read_timeout(Some(Duration::from_millis(20)))?;
    let (vectors, mut controls) =
        ([IoSlice::new(&payload)], [(); WINDOW].map(|()| SendAncillaryBuffer::default()));
    let mut headers = controls.each_mut().map(|control| MMsgHdr::new(&vectors, control));
    let (began, mut buffer, mut echoed, mut due) = (Instant::now(), payload.clone(), 0, WINDOW);
    while began.elapsed() < length {
        sendmmsg(&socket, &mut headers[..due], SendFlags::empty())?;
        let count = receive(&socket, &mut buffer);
        // Silence means that the whole window was lost.
        (echoed, due) = (echoed + count, if count == 0 { WINDOW } else { count });
    }
    println!("{echoed}");
    Ok(())
}
