use std::net::{IpAddr, SocketAddr};

/// The explicit congestion notification of an IP header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Ecn {
    /// The transport does not take part.
    #[default]
    NotCapable = 0,
    /// It does: ECT(1).
    Ect1 = 1,
    /// It does: ECT(0).
    Ect0 = 2,
    /// A router has met congestion.
    Ce = 3,
}

impl Ecn {
    pub(crate) fn from_bits(bits: u8) -> Self {
        [Self::NotCapable, Self::Ect1, Self::Ect0, Self::Ce][usize::from(bits & 3)]
    }
}

/// A UDP datagram, received or to send. Sending a received one answers it with its own payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram<'a> {
    /// Where it is from, or for.
    pub peer: SocketAddr,
    /// This host's address. Without one, the socket's or the route's is used.
    pub local: Option<IpAddr>,
    /// Its congestion bits.
    pub ecn: Ecn,
    /// What it carries.
    pub payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// A datagram for `peer`.
    pub fn new(peer: SocketAddr, payload: &'a [u8]) -> Self {
        Self { peer, local: None, ecn: Ecn::NotCapable, payload }
    }

    /// A datagram back to this one's sender, from the address that this one was for.
    pub fn reply<'b>(&self, payload: &'b [u8]) -> Datagram<'b> {
        Datagram { local: self.local, ..Datagram::new(self.peer, payload) }
    }

    /// The same, with these congestion bits.
    pub fn with_ecn(self, ecn: Ecn) -> Self {
        Self { ecn, ..self }
    }
}

/// A batch of received datagrams. Using it again allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Datagrams {
    headers: Vec<(Datagram<'static>, std::ops::Range<usize>)>,
    payloads: Vec<u8>,
}

impl Datagrams {
    /// An empty batch.
    pub fn new() -> Self {
        Self::default()
    }

    /// The number of datagrams.
    pub fn len(&self) -> usize {
        self.headers.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.headers.is_empty()
    }

    /// The datagrams, in order of arrival.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Datagram<'_>> + Clone {
        self.headers
            .iter()
            .map(|(header, range)| Datagram { payload: &self.payloads[range.clone()], ..*header })
    }

    pub(crate) fn clear(&mut self) {
        self.headers.clear();
        self.payloads.clear();
    }

    pub(super) fn push(&mut self, Datagram { peer, local, ecn, payload }: Datagram<'_>) {
        let start = self.payloads.len();
        self.payloads.extend_from_slice(payload);
        self.headers.push((Datagram { peer, local, ecn, payload: &[] }, start..self.payloads.len()));
    }
}
