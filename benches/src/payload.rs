//! Data that tells which call, sender, receiver and offset it belongs to.

/// Odd, so that no word repeats within a block.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// Changes every byte from one call to the next, so that not one stale byte passes.
const NEXT_CALL: u64 = 0x0101_0101_0101_0101;

/// The content of one block in one call.
#[derive(Clone, Copy)]
pub(crate) struct Payload {
    pub(crate) call: u64,
    pub(crate) from: usize,
    pub(crate) to: usize,
}

impl Payload {
    fn words(self) -> impl Iterator<Item = [u8; 8]> {
        let pair = ((self.from as u64) << 32 | self.to as u64).wrapping_mul(STEP);
        let mut word = (pair ^ pair >> 29).wrapping_add(self.call.wrapping_mul(NEXT_CALL));
        std::iter::repeat_with(move || {
            word = word.wrapping_add(STEP);
            word.to_le_bytes()
        })
    }

    pub(crate) fn fill(self, block: &mut [u8]) {
        let (whole, tail) = block.as_chunks_mut();
        let mut words = self.words();
        whole.iter_mut().zip(&mut words).for_each(|(place, word)| *place = word);
        tail.iter_mut().zip(words.flatten()).for_each(|(place, byte)| *place = byte);
    }

    /// The offset of the first byte that differs.
    pub(crate) fn first_wrong(self, block: &[u8]) -> Option<usize> {
        let (whole, tail) = block.as_chunks();
        let mut words = self.words();
        if whole.iter().zip(&mut words).all(|(found, word)| *found == word)
            && tail.iter().zip(words.flatten()).all(|(found, byte)| *found == byte)
        {
            return None;
        }
        block.iter().zip(self.words().flatten()).position(|(found, byte)| *found != byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAYLOAD: Payload = Payload { call: 255, from: 1, to: 2 };

    fn filled(payload: Payload, length: usize) -> Vec<u8> {
        let mut block = vec![0; length];
        payload.fill(&mut block);
        block
    }

    #[test]
    fn any_one_byte_left_from_the_last_call_is_found() {
        for length in 0..40 {
            let (stale, fresh) =
                (filled(Payload { call: 254, ..PAYLOAD }, length), filled(PAYLOAD, length));
            assert_eq!(PAYLOAD.first_wrong(&fresh), None);
            for offset in 0..length {
                let mut block = fresh.clone();
                block[offset] = stale[offset];
                assert_eq!(PAYLOAD.first_wrong(&block), Some(offset));
            }
        }
    }

    #[test]
    fn a_misplaced_block_is_found() {
        for (from, to) in [(2, 1), (0, 2), (1, 3)] {
            assert!(PAYLOAD.first_wrong(&filled(Payload { from, to, ..PAYLOAD }, 1)).is_some());
        }
        assert!(PAYLOAD.first_wrong(&filled(PAYLOAD, 24)[8..]).is_some());
    }
}
