use relayd_common::{BUFFER_SIZES, Pool};
use relayd_sessions::{Account, Route, Table};
use relayd_wire::derp::{Gone, frame_len, kind, put_frame};
use relayd_wire::disco::PONG_LEN;
use relayd_wire::key::NodeKey;

/// What the allocator adds to a buffer.
pub(crate) const ALLOCATION_OVERHEAD: usize = 16;

/// Frames are gathered up to one TLS record's worth.
pub(crate) const PARCEL_BYTES: usize = BUFFER_SIZES[1];

/// How far back a frame looks for a parcel to its receiver.
const OPEN_PARCELS: usize = 16;

/// Parcels of one turn that get a pooled buffer. A read of tiny packets for many receivers would take megabytes.
const POOLED_PARCELS: usize = 64;

/// Which part of a send queue frames wait in. The earlier overtakes the later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Control,
    Disco,
    Data,
    /// Data that came by UDP. It may wait longer, since the inner stream would take a drop for congestion.
    Bridged,
    /// Data from another tenant than the receiver's, with that tenant's ID. All its senders share one sender's part.
    Foreign(u32),
}

/// Packets and their payload bytes. Control frames count as neither.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketCount {
    pub packets: u32,
    pub bytes: u32,
}

impl PacketCount {
    #[inline]
    pub(crate) fn packet(payload: &[u8]) -> Self {
        Self { packets: 1, bytes: payload.len() as u32 }
    }
}

impl std::ops::AddAssign for PacketCount {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.packets += other.packets;
        self.bytes += other.bytes;
    }
}

/// Whole frames from one sender to one receiver. It crosses shards and joins a queue without being copied.
#[derive(Debug)]
pub struct Parcel {
    pub from: Route,
    pub to: Route,
    pub lane: Lane,
    pub load: PacketCount,
    pub frames: Vec<u8>,
}

impl Parcel {
    /// For a parcel that must wait: many tiny ones would otherwise hold a whole buffer each.
    #[cold]
    pub fn compacted(mut self, pool: &mut Pool) -> Self {
        if self.frames.len() * 4 < self.frames.capacity() {
            let exact = self.frames.clone();
            pool.give(std::mem::replace(&mut self.frames, exact));
        }
        self
    }

    /// The heap that it takes while it waits in a list.
    pub fn bytes(&self) -> usize {
        self.frames.capacity() + ALLOCATION_OVERHEAD + 2 * size_of::<Self>()
    }

    /// Whether it holds more than one TLS record's worth, as only a single large packet makes it.
    #[inline]
    pub fn is_large(&self) -> bool {
        self.frames.capacity() > PARCEL_BYTES
    }

    /// Frames from the relay itself.
    pub fn control(to: Route, frames: Vec<u8>) -> Self {
        Self { from: to, to, lane: Lane::Control, load: PacketCount::default(), frames }
    }
}

/// The rare effects of a read, which the shard carries out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// The connection took the place of a duplicate, so two live clients share its key.
    Contested,
    Watch,
    ClosePeer(NodeKey),
    ReturnPong(Pong),
}

/// The answer to a ping that the half bridge carried. A client trusts only the path by which that comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pong {
    pub vni: u32,
    pub to: NodeKey,
    pub packet: [u8; PONG_LEN],
}

/// The parcels of one turn, in the order in which they must be delivered.
#[derive(Debug, Default)]
pub struct Outbox {
    pub parcels: Vec<Parcel>,
    pub commands: Vec<Command>,
}

impl Outbox {
    /// The parcel that the next `length` bytes for this receiver go into, with room made for them.
    #[inline]
    pub(crate) fn open(
        &mut self,
        from: Route,
        to: Route,
        lane: Lane,
        length: usize,
        pool: &mut Pool,
    ) -> &mut Parcel {
        let mut recent = self.parcels.iter().enumerate().rev().take(OPEN_PARCELS);
        let found = recent.find(|(_, parcel)| parcel.to == to && parcel.from == from && parcel.lane == lane);
        let place = match found.map(|(place, parcel)| (place, parcel.frames.len() + length)) {
            Some((place, total)) if total <= PARCEL_BYTES => {
                pool.grow(&mut self.parcels[place].frames, length);
                place
            }
            filled => {
                let frames = match filled {
                    // After one full parcel, more is likely to follow.
                    Some(_) => pool.take(length.max(PARCEL_BYTES)),
                    None if self.parcels.len() < POOLED_PARCELS => pool.take(length),
                    None => Vec::with_capacity(length),
                };
                self.parcels.push(Parcel { from, to, lane, load: PacketCount::default(), frames });
                self.parcels.len() - 1
            }
        };
        &mut self.parcels[place]
    }

    /// Adds a packet for `keys[1]` from `keys[0]`, framed for a client or for another server of the region.
    #[inline(always)]
    pub fn post(
        &mut self,
        from: Route,
        to: Route,
        lane: Lane,
        keys: [&NodeKey; 2],
        packet: &[u8],
        pool: &mut Pool,
    ) {
        let [source, destination] = keys.map(|key| &key.as_bytes()[..]);
        let length = frame_len(&[source, packet]) + if to.is_uplink() { destination.len() } else { 0 };
        let parcel = self.open(from, to, lane, length, pool);
        if to.is_uplink() {
            put_frame(&mut parcel.frames, kind::FORWARD_PACKET, [source, destination, packet]);
        } else {
            put_frame(&mut parcel.frames, kind::RECV_PACKET, [source, packet]);
        }
        parcel.load += PacketCount::packet(packet);
    }

    pub(crate) fn control<const N: usize>(&mut self, to: Route, kind: u8, body: [&[u8]; N], pool: &mut Pool) {
        put_frame(&mut self.open(to, to, Lane::Control, frame_len(&body), pool).frames, kind, body);
    }

    /// Removes one route to a key. If it was the last, sends peer-gone to the local clients that had received from
    /// it, as derpserver's `notePeerGoneFromRegionLocked` does.
    pub(crate) fn announce_gone(&mut self, account: &Account, route: Route, table: &Table) {
        for recipient in account.leave(route) {
            if let Some(to) =
                table.find(&recipient).and_then(|recipient| recipient.route()).filter(|to| !to.is_uplink())
            {
                let mut notice = Vec::new();
                put_frame(
                    &mut notice,
                    kind::PEER_GONE,
                    [account.key.as_bytes(), &[Gone::Disconnected as u8]],
                );
                table.gone_notices.add(1);
                self.parcels.push(Parcel::control(to, notice));
            }
        }
    }
}
