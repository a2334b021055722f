//! How a signal fits in the 32 bits of an immediate.
//!
//! Both ends of a connection keep a table of the words that it has set, in step because receives
//! complete in order. An immediate names a slot, and holds the low bits of the value. A word that
//! is not in the table, or whose high bits have changed, goes as a SEND and takes the next slot.

/// A team uses 2 words of a peer's for short blocks, and up to 21 for long ones.
const SLOTS: usize = 64;
const LOW_BITS: u32 = 24;
const LOW_MASK: u32 = (1 << LOW_BITS) - 1;

/// The immediate that an end sends as it closes. To the adapter a closed peer is just a silent one,
/// so each process that ends after its peers would otherwise wait for answers that cannot come.
pub(super) const CLOSING: u32 = u32::MAX;

/// A value for a word of the receiver's. As it lies in memory, it is the body of a SEND.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Word {
    /// The serial number of the registration, which is never reused as keys and addresses are.
    pub region: u64,
    pub address: u64,
    pub value: u64,
}

impl Word {
    fn with_low_bits(self, low: u32) -> Self {
        Self { value: self.value & !u64::from(LOW_MASK) | u64::from(low), ..self }
    }
}

/// A signal on the wire. Either kind takes a receive, which completes only once every earlier WRITE
/// has been placed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Notice {
    Immediate(u32),
    Send(Word),
}

/// One end's copy, for one direction. The values in it lack their low bits.
#[derive(Default)]
pub(super) struct Table(Vec<Word>);

impl Table {
    /// One that never allocates again.
    pub(super) fn reserved() -> Self {
        Self(Vec::with_capacity(SLOTS))
    }

    /// The notices must be posted in the order in which they are made.
    #[inline]
    pub(super) fn encode(&mut self, word: Word) -> Notice {
        let wanted = word.with_low_bits(0);
        let Some(slot) = self.0.iter().rposition(|&known| known == wanted) else {
            self.learn(word);
            return Notice::Send(word);
        };
        Notice::Immediate((slot as u32) << LOW_BITS | word.value as u32 & LOW_MASK)
    }

    #[inline]
    pub(super) fn decode(&mut self, notice: Notice) -> Option<Word> {
        match notice {
            Notice::Immediate(bits) => {
                Some(self.0.get((bits >> LOW_BITS) as usize)?.with_low_bits(bits & LOW_MASK))
            }
            Notice::Send(word) => {
                self.learn(word);
                Some(word)
            }
        }
    }

    /// A full table starts again, which sheds the words of teams that have gone.
    fn learn(&mut self, word: Word) {
        if self.0.len() == SLOTS {
            self.0.clear();
        }
        self.0.push(word.with_low_bits(0));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_rising_word_is_sent_whole_once_in_16_million_values() {
        let mut table = Table::default();
        let word = |value| Word { region: 1, address: 8, value };
        let values = (1..100).chain((1 << 24) - 50..(1 << 24) + 50);
        let whole = values.filter(|&value| matches!(table.encode(word(value)), Notice::Send(_)));
        assert_eq!(Vec::from_iter(whole), [1, 1 << 24]);
    }

    #[test]
    fn an_immediate_for_an_empty_slot_means_nothing() {
        assert_eq!(Table::reserved().decode(Notice::Immediate(7)), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_receiver_gets_every_word_as_it_was_sent(
            words in prop::collection::vec((0..2_u64, 0..24_u64, 0..3_u64, any::<u32>()), 0..400),
        ) {
            let (mut sender, mut receiver) = (Table::default(), Table::reserved());
            for (region, address, high, low) in words {
                let word = Word { region, address, value: high << 62 | u64::from(low >> 7) };
                let notice = sender.encode(word);
                prop_assert!(!matches!(notice, Notice::Immediate(CLOSING)));
                prop_assert_eq!(receiver.decode(notice), Some(word));
            }
            prop_assert_eq!(receiver.0.capacity(), SLOTS);
        }
    }
}
