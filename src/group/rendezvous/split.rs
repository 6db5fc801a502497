//! What the ranks of a working group do together, with its own connection as their channel.

use super::assemble::{Blueprint, connect_device};
use super::channel::GroupChannel;
use super::connect::Connector;
use super::errors::damaged_from;
use super::rounds::Rendezvous;
use crate::group::group::{Attached, Group};
use crate::runtime::Device;
use opdock_sdk::{Result, ensure};

/// What one rank gave to `split`.
#[derive(Clone, Copy)]
struct Choice {
    color: i64,
    key: i64,
}

impl Choice {
    fn encode(self) -> Vec<u8> {
        [self.color.to_le_bytes(), self.key.to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8], sender: usize) -> Result<Self> {
        let (&[color, key], []) = bytes.as_chunks() else { return Err(damaged_from(sender)) };
        Ok(Self { color: i64::from_le_bytes(color), key: i64::from_le_bytes(key) })
    }
}

/// The ranks that share a group with `rank`, in their new order. One with a negative color is alone.
fn members_with(rank: usize, choices: &[Choice]) -> Vec<usize> {
    let color = choices[rank].color;
    if color < 0 {
        return vec![rank];
    }
    let mut members: Vec<usize> = (0..choices.len()).filter(|&other| choices[other].color == color).collect();
    members.sort_by_key(|&member| choices[member].key);
    members
}

impl Group {
    pub fn split(&self, color: i64, key: i64) -> Result<Option<Self>> {
        self.membership()?;
        let guard = self.begin_call()?;
        let mut channel = GroupChannel(&guard);
        let mut rendezvous = Rendezvous::new(&mut channel, self.rank, self.size);

        let encoded = rendezvous.all_gather(Ok(Choice { color, key }.encode()))?;
        let choices = encoded.iter().enumerate().map(|(rank, bytes)| Choice::decode(bytes, rank));
        let members = members_with(self.rank, &choices.collect::<Result<Vec<_>>>()?);
        rendezvous.narrow(members.clone());

        // A rank that joins no group must still attend every round, so it makes a group of one and drops it.
        let joins = color >= 0;
        let device = if joins { self.device() } else { None };
        let settings = &self.current_settings();
        let group = Blueprint { settings, device, parent_ranks: members }.assemble(&mut rendezvous)?;
        Ok(joins.then_some(group))
    }

    pub fn attach(&self, device: &'static Device) -> Result {
        let membership = self.membership()?;
        let guard = self.begin_call()?;
        let new_device = match self.device() {
            None => Some(device),
            Some(attached) => {
                ensure!(std::ptr::eq(attached, device), "the group is attached to {} already", attached.name);
                None
            }
        };
        let mut channel = GroupChannel(&guard);
        let rendezvous = &mut Rendezvous::new(&mut channel, self.rank, self.size);
        let mut connector = Connector { rendezvous, settings: &self.current_settings(), membership };
        let link = connect_device(&mut connector, new_device, &self.hosts)?;
        self.set_attached(Attached { device, link })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn members_are_ordered_by_key_and_then_by_rank() {
        let choices = [(1, 5), (0, 0), (1, -2), (-1, 0), (1, 5), (-1, 0)].map(|(color, key)| Choice { color, key });
        assert_eq!(members_with(4, &choices), [2, 0, 4]);
        assert_eq!(members_with(1, &choices), [1]);
        assert_eq!(members_with(5, &choices), [5]);
    }
}
