//! Frames that a program redirects to an `XSKMAP`, and those that the application sends.

use std::sync::{Arc, Weak};

use uxdp_core::{Action, Burst, Error, Frame, Packet, Redirect, Result, checksum};
use uxdp_maps::{Destination, Map, MapKind, RawMap, flags};

use super::{Router, Routing};
use crate::capture::Point;
use crate::phase::{Marker, Phase};
use crate::pool::Pool;

/// The most slots of an `XSKMAP` that are filled. No device has more queues.
const MAX_SLOTS: u32 = 4096;

/// Takes the number of a handler, and the packets for it.
pub type Application<'a> = dyn FnMut(usize, &mut Burst) + 'a;

/// What an `XSKMAP`'s slots hold: the workers that serve it, and the number of its handler.
struct Slot(Weak<Pool>, usize);

impl Slot {
    fn of(destination: &Destination) -> Option<&Self> {
        destination.program.as_ref()?.downcast_ref()
    }
}

/// The keys of an `XSKMAP` that lead to an application.
pub fn socket_keys(map: &Map) -> impl Iterator<Item = [u8; 4]> + use<> {
    (0..map.def().max_entries.min(MAX_SLOTS)).map(u32::to_ne_bytes)
}

/// Makes every slot of these maps lead to the application of `pool`.
pub fn connect_application(pool: &Arc<Pool>, maps: &[(String, Map)]) -> Result<()> {
    let is_taken = |(_, map): &&(String, Map)| {
        let first = map.target(&[0; 4]);
        let slot = first.as_ref().and_then(|target| Slot::of(target.downcast_ref()?));
        slot.is_some_and(|slot| slot.0.as_ptr() != Arc::as_ptr(pool))
    };
    if let Some((name, _)) = maps.iter().find(is_taken) {
        return Err(Error::invalid(format!(
            "other workers have map `{name}`; attach all the devices together, with `and`"
        )));
    }
    for (handler, (name, map)) in maps.iter().enumerate() {
        let slot = Arc::new(Slot(Arc::downgrade(pool), handler));
        for key in socket_keys(map) {
            map.set_destination(&key, &key, Some((0, slot.clone())), flags::ANY)
                .map_err(Error::in_map(name))?;
        }
    }
    Ok(())
}

impl Routing<'_, '_> {
    /// The handler that a packet was redirected to.
    fn handler_of(&self, packet: &mut Packet<'_>) -> Option<usize> {
        // SAFETY: the frame is only read.
        let Redirect { map, key, .. } = unsafe { packet.frame_mut() }.redirect;
        if packet.action() != Action::Redirect || map <= Redirect::DEVICE {
            return None;
        }
        // SAFETY: the program has just named one of this process's maps, and the runner is still pinned.
        let destination = unsafe {
            Some(RawMap::from_address(map as usize))
                .filter(|map| map.def().kind == MapKind::XskMap)?
                .destination(key)
        };
        let Slot(pool, handler) = Slot::of(destination?)?;
        (pool.as_ptr() == Arc::as_ptr(&self.router.pool)).then_some(*handler)
    }

    /// Notes which frames are for the application's handlers, and returns a bit for each.
    pub fn set_aside(&mut self, burst: &mut Burst) -> u64 {
        let mut all = 0;
        if self.router.has_application() {
            self.router.for_handlers.fill(0);
            for (index, mut packet) in burst.packets().enumerate() {
                if let Some(handler) = self.handler_of(&mut packet) {
                    self.router.for_handlers[handler] |= 1 << index;
                    all |= 1 << index;
                }
            }
        }
        all
    }

    /// Sends an application's own frames. With `are_datagrams` each is a UDP datagram whose checksum is unfinished.
    pub fn originate(&mut self, ifindex: u32, burst: &mut Burst, mut are_datagrams: bool) {
        self.router.own.counters.add_application(0, burst.len() as u64);
        if self.router.pool.telemetry.capture.is_on() {
            for mut packet in burst.packets() {
                packet.set_action(Action::Tx);
                // A dump is to show what the wire gets.
                if are_datagrams {
                    checksum::finish_udp(packet.data_mut());
                }
            }
            are_datagrams = false;
            self.router.capture(ifindex, burst, |_| true);
        }
        if are_datagrams {
            self.send_datagrams(ifindex, burst.packets());
        } else {
            burst.packets().for_each(|mut packet| _ = self.send(ifindex, &mut packet, false));
        }
    }
}

impl Router {
    /// Lends each handler the frames that were set aside for it, and leaves them with the actions that it chose.
    /// The runner is not pinned meanwhile, so a slow handler holds up no other thread.
    ///
    /// A handler may run a program of its own on them. The result keeps the maps that they then name.
    pub fn lend(&mut self, burst: &mut Burst, ifindex: u32, application: &mut Application<'_>) -> Vec<Map> {
        let (mut frames, mut named) = (std::mem::take(&mut self.lent), Vec::new());
        for (handler, chosen) in self.for_handlers.iter().enumerate().filter(|(_, chosen)| **chosen != 0) {
            let is_chosen = |(index, _): &(usize, &mut Frame)| chosen >> index & 1 != 0;
            // SAFETY: each original is left alone until its copy, which describes the same buffers, takes its place.
            let originals = unsafe { burst.frames_mut() };
            let (code, redirect) = (Action::Drop as u32, Redirect::default());
            let copy = |(_, frame): (_, &mut Frame)| Frame { code, ifindex, redirect, ..frame.clone() };
            frames.extend(originals.iter_mut().enumerate().filter(is_chosen).map(copy));
            // SAFETY: these are some of a burst's frames.
            let lent = unsafe { Burst::from_frames(&mut frames) };
            Marker::during(Phase::Application, || application(handler, lent));
            let goes_on = |packet: &Packet<'_>| !matches!(packet.action(), Action::Drop | Action::Aborted);
            self.own
                .counters
                .add_application(lent.len() as u64, lent.packets().filter(goes_on).count() as u64);
            self.capture(ifindex, lent, goes_on);
            for ((_, original), frame) in
                originals.iter_mut().enumerate().filter(is_chosen).zip(frames.drain(..))
            {
                *original = frame;
                if original.redirect.map > Redirect::DEVICE {
                    match Map::at(original.redirect.map as usize) {
                        Some(map) => named.push(map),
                        None => original.redirect = Redirect::default(),
                    }
                }
            }
        }
        self.lent = frames;
        named
    }

    fn capture(&self, ifindex: u32, burst: &mut Burst, is_chosen: impl Fn(&Packet<'_>) -> bool) {
        let capture = &self.pool.telemetry.capture;
        if capture.is_on() {
            capture.record(self.capture_point(Point::Application, ifindex), burst, |_, packet| {
                is_chosen(packet)
            });
        }
    }
}
