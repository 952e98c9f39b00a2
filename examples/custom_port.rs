//! A port of your own: frames come from one channel, and those that are sent back go into another.
//! It needs no privileges.
//!
//! `make examples && cargo run --example custom_port target/xdp/macswap.o`

use std::sync::mpsc::{Receiver, Sender, TryRecvError, channel};

use uxdp::{Action, Burst, BurstBuffer, Counters, DropReason, Engine, Object, Port, PortError, Tally};

struct Channels {
    incoming: Receiver<Vec<u8>>,
    outgoing: Sender<Vec<u8>>,
    buffer: BurstBuffer,
}

impl Port for Channels {
    fn receive(&mut self, counters: &Counters) -> Result<Option<&mut Burst>, PortError> {
        self.buffer.clear();
        while !self.buffer.is_full() {
            match self.incoming.try_recv() {
                Ok(frame) => {
                    self.buffer.push(&frame).unwrap_or_else(|misfit| counters.add_drops(misfit.into(), 1))
                }
                Err(TryRecvError::Disconnected) if self.buffer.burst().is_empty() => return Ok(None),
                Err(_) => break,
            }
        }
        Ok(Some(self.buffer.burst()))
    }

    fn complete(&mut self, _: Tally, counters: &Counters) -> Result<(), PortError> {
        for packet in self.buffer.burst().packets() {
            match packet.action() {
                Action::Tx if self.outgoing.send(packet.to_vec()).is_ok() => counters.add_sent(1),
                Action::Tx => counters.add_drops(DropReason::TxFailed, 1),
                Action::Pass => counters.add_drops(DropReason::NoHost, 1),
                Action::Redirect => counters.add_drops(DropReason::NoTarget, 1),
                _ => {}
            }
        }
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let path = std::env::args().nth(1).unwrap_or("target/xdp/macswap.o".into());
    let program = Object::open(path)?.set_engine(Engine::Checked).load()?.program("macswap")?;

    let ((to_port, incoming), (outgoing, from_port)) = (channel(), channel());
    let workers = program.attach(Channels { incoming, outgoing, buffer: BurstBuffer::new() }).start()?;
    to_port.send((0..14).collect())?;
    drop(to_port);

    println!("{:?}", from_port.recv()?);
    println!("{} sent", workers.join()?.sent);
    Ok(())
}
