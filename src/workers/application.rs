//! Frames that a program redirects to an `XSKMAP`, and those that the application sends.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use uxdp_core::Redirect;
use uxdp_maps::{Destination, MapKind, RawMap, flags};

use super::mailbox::Wish;
use super::router::Routing;
use super::team::Team;
use crate::inspect::{Marker, Phase};
use crate::maps::Map;
use crate::wiretap::Point;
use crate::{Action, Burst, Error, Loaded, Packet, Result};

/// The most slots of an `XSKMAP` that are filled. No device has more queues.
const MAX_SLOTS: u32 = 4096;

/// Takes the packets of the `XSKMAP` with this place in the team's list.
pub(super) type Application<'a> = dyn FnMut(usize, &mut Burst) + 'a;
pub(super) type Handler = Box<dyn FnMut(&mut Burst) + Send>;

/// What an `XSKMAP`'s slots hold: a team's list of such maps, and its place there.
struct Place(Arc<[String]>, usize);

pub(super) fn socket_map(loaded: &Loaded, name: &str) -> Result<Map> {
    let map = loaded.map(name)?;
    match map.kind() {
        MapKind::XskMap => Ok(map),
        kind => {
            Err(Error::invalid(format!("map `{name}` is of type {kind}, but an application needs an XSKMAP")))
        }
    }
}

fn keys(map: &Map) -> impl Iterator<Item = [u8; 4]> + use<> {
    (0..map.max_entries().min(MAX_SLOTS)).map(u32::to_ne_bytes)
}

impl Team {
    pub(super) fn has_application(&self) -> bool {
        !self.socket_maps.is_empty()
    }

    /// Makes every slot of the application's maps lead to it.
    pub(super) fn open_slots(&self, loaded: &Loaded) -> Result<()> {
        let maps =
            self.socket_maps.iter().map(|name| socket_map(loaded, name)).collect::<Result<Vec<_>>>()?;
        let is_taken = |map: &&Map| {
            let target = map.raw.target(&[0; 4]);
            target.is_some_and(|target| {
                target.downcast_ref::<Destination>().is_some_and(|slot| slot.program.is_some())
            })
        };
        if let Some(map) = maps.iter().find(is_taken) {
            return Err(Error::invalid(format!(
                "other workers have map `{}`; attach all the devices together, with `and`",
                map.name()
            )));
        }
        maps.iter().enumerate().try_for_each(|(place, map)| {
            let target = Arc::new(Place(self.socket_maps.clone(), place));
            keys(map)
                .try_for_each(|key| {
                    map.raw.set_destination(&key, &key, Some((0, target.clone())), flags::ANY)
                })
                .map_err(map.failed())
        })
    }

    /// Empties the slots, as closing the sockets does in the kernel.
    pub(super) fn close_slots(&self) {
        let loaded = self.program().loaded;
        self.socket_maps.iter().flat_map(|name| loaded.map(name)).for_each(|map| map.raw.clear_slots());
    }
}

impl Routing<'_, '_> {
    /// The place of the `XSKMAP` that a packet was redirected to, if the application has it.
    fn place(&self, packet: &mut Packet<'_>) -> Option<usize> {
        // SAFETY: the frame is only read.
        let Redirect { map, key, .. } = unsafe { packet.frame_mut() }.redirect;
        if self.team.is_in_kernel {
            return Some(0);
        } else if packet.action() != Action::Redirect || map <= Redirect::DEVICE {
            return None;
        }
        // SAFETY: a helper wrote the address of one of this process's maps, during the machine's burst.
        let map = Some(unsafe { RawMap::from_address(map as usize) })
            .filter(|map| map.def().kind == MapKind::XskMap)?;
        // SAFETY: as above.
        let Place(list, place) = unsafe { map.destination(key) }?.program.as_ref()?.downcast_ref()?;
        Arc::ptr_eq(list, &self.team.socket_maps).then_some(*place)
    }

    /// Lends the application its packets of a burst, and leaves them with the actions that it chose.
    pub(super) fn consult(&mut self, burst: &mut Burst, application: &mut Application<'_>) {
        let (mut frames, ifindex) = (std::mem::take(&mut self.router.lent), self.machine.env.ingress_ifindex);
        for place in 0..self.team.socket_maps.len() {
            let mut chosen = 0u64;
            frames.clear();
            for (index, mut packet) in burst.packets().enumerate() {
                if self.place(&mut packet) == Some(place) {
                    // SAFETY: the original is left alone until the copy takes its place.
                    let frame = unsafe { packet.frame_mut() }.clone();
                    frames.push(uxdp_core::Frame {
                        code: Action::Drop as u32,
                        ifindex,
                        redirect: Redirect::default(),
                        ..frame
                    });
                    chosen |= 1 << index;
                }
            }
            if frames.is_empty() {
                continue;
            }
            // SAFETY: these are some of a burst's frames.
            let lent = unsafe { Burst::from_frames(&mut frames) };
            Marker::during(Phase::Application, || application(place, lent));
            let goes_on = |packet: &Packet<'_>| !matches!(packet.action(), Action::Drop | Action::Aborted);
            self.counters().add_application(lent.len() as u64, lent.packets().filter(goes_on).count() as u64);
            if self.team.wiretap.is_on() {
                self.team
                    .wiretap
                    .record(self.spot(Point::Application, ifindex), lent, |_, packet| goes_on(packet));
            }
            let originals = burst.packets().enumerate().filter(|(index, _)| chosen >> index & 1 != 0);
            for ((_, mut packet), frame) in originals.zip(frames.drain(..)) {
                // SAFETY: it describes the same buffers.
                *unsafe { packet.frame_mut() } = frame;
            }
        }
        self.router.lent = frames;
    }

    /// Sends as many of an application's own frames as the port has room for, and returns their number.
    pub(super) fn originate(&mut self, ifindex: u32, burst: &mut Burst, waits: bool) -> usize {
        let count = if waits { burst.len().min(self.room(ifindex)) } else { burst.len() };
        self.counters().add_application(0, count as u64);
        burst.packets().for_each(|mut packet| packet.set_action(Action::Tx));
        if self.team.wiretap.is_on() {
            self.team.wiretap.record(self.spot(Point::Application, ifindex), burst, |index, _| index < count);
        }
        burst.packets().take(count).for_each(|mut packet| _ = self.send(ifindex, &mut packet, false));
        count
    }
}

/// One worker, as its [handler](crate::Attachment::on_xsk) knows it. Any thread can send through a clone.
#[derive(Clone, Debug)]
pub struct WorkerHandle {
    pub(super) team: Weak<Team>,
    pub(super) index: usize,
    pub(super) cpu: u32,
    pub(super) interfaces: Vec<u32>,
}

impl WorkerHandle {
    pub(super) fn new(team: &Arc<Team>, index: usize) -> Self {
        let mut interfaces: Vec<_> = team.interfaces.iter().map(|(ifindex, _)| *ifindex).collect();
        interfaces.extend(team.bonds.keys());
        interfaces.sort_unstable();
        interfaces.dedup();
        Self { team: Arc::downgrade(team), index, cpu: team.seats[index].cpu, interfaces }
    }

    /// Its number, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The CPU that it counts as.
    pub fn cpu(&self) -> u32 {
        self.cpu
    }

    /// The indices of the interfaces that frames can be sent through, in rising order.
    pub fn interfaces(&self) -> &[u32] {
        &self.interfaces
    }

    pub(super) fn check_interface(&self, interface: u32) -> Result<()> {
        match self.interfaces.contains(&interface) {
            true => Ok(()),
            false => Err(Error::NotFound(format!(
                "the workers have no port on interface {interface}, only on {:?}; a port of your own needs an `origin`",
                self.interfaces
            ))),
        }
    }

    /// Has the worker send copies of these frames through an interface, after its present burst.
    /// Returns how many it took, which is none while 8,192 are waiting.
    pub fn send(&self, interface: u32, frames: &mut Burst) -> Result<usize> {
        self.check_interface(interface)?;
        let team = self
            .team
            .upgrade()
            .filter(|team| !team.is_stopping() && team.unfinished.load(SeqCst) > 0)
            .ok_or(Error::Stopped)?;
        let mut parcel = team.seats[self.index].mailbox.new_parcel(Wish::Originate { ifindex: interface });
        frames.packets().for_each(|packet| parcel.push(&packet, uxdp_io::vlan::NONE));
        Ok(if !frames.is_empty() && team.post(self.index, parcel) { frames.len() } else { 0 })
    }
}
