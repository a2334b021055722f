//! A rank and the server show each other that they know the secret, without sending it.

use std::io;

use hmac::{Hmac, KeyInit, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

use super::link::{Link, LinkError};
use super::wire::{Identity, Message, Nonce, Proof};
use crate::Secret;

/// Part of each proof, so that one cannot be played back to its maker.
#[derive(Clone, Copy)]
enum Prover {
    Rank,
    Server,
}

/// A connection that has said who it is, and awaits the server's answer.
pub(super) struct Candidate {
    pub link: Link,
    pub identity: Identity,
    /// The server's proof. `None` if the candidate's own was wrong.
    pub welcome: Option<Proof>,
}

/// The server's side, up to its answer.
pub(super) async fn challenge_client(
    mut link: Link,
    secret: &Secret,
) -> Result<Candidate, LinkError> {
    let challenge = random_nonce()?;
    link.send_banner().await?;
    link.send(&Message::Challenge(challenge)).await?;
    let Message::Hello { identity, nonce, proof } = link.receive().await? else {
        return Err(LinkError::OutOfTurn);
    };
    let claim_by = |prover| Claim::new(secret, prover, [challenge, nonce], &identity);
    let is_proved = claim_by(Prover::Rank).accepts(&proof);
    let welcome = is_proved.then(|| claim_by(Prover::Server).proof());
    Ok(Candidate { link, identity, welcome })
}

/// A rank's side, after the banner.
pub(super) async fn authenticate(
    link: &mut Link,
    identity: &Identity,
    secret: &Secret,
) -> Result<(), LinkError> {
    let Message::Challenge(challenge) = link.receive().await? else {
        return Err(LinkError::OutOfTurn);
    };
    let nonce = random_nonce()?;
    let claim_by = |prover| Claim::new(secret, prover, [challenge, nonce], identity);
    let proof = claim_by(Prover::Rank).proof();
    link.send(&Message::Hello { identity: identity.clone(), nonce, proof }).await?;
    match link.receive().await? {
        Message::Welcome(proof) if claim_by(Prover::Server).accepts(&proof) => Ok(()),
        Message::Welcome(_) => Err(LinkError::Impostor),
        Message::Failed { cause, .. } => Err(LinkError::Refused(cause)),
        _ => Err(LinkError::OutOfTurn),
    }
}

/// That one side of this connection knows the secret.
struct Claim(Hmac<Sha256>);

impl Claim {
    fn new(secret: &Secret, prover: Prover, nonces: [Nonce; 2], identity: &Identity) -> Self {
        let mut mac = Hmac::new_from_slice(secret.0.as_ref()).expect("HMAC takes any key");
        mac.update(&[prover as u8, identity.has_met.into()]);
        mac.update(nonces.as_flattened());
        mac.update([identity.rank, identity.size].map(|n| (n as u32).to_le_bytes()).as_flattened());
        mac.update(identity.job.as_bytes());
        Self(mac)
    }

    fn proof(self) -> Proof {
        self.0.finalize().into_bytes().into()
    }

    /// Takes the same time wherever a wrong proof differs.
    fn accepts(self, proof: &Proof) -> bool {
        self.0.verify_slice(proof).is_ok()
    }
}

pub(super) fn random_nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    // The kernel never cuts short a request of up to 256 bytes.
    getrandom(&mut nonce, GetRandomFlags::empty())?;
    Ok(nonce)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected bytes come from Python's `hmac`.
    #[test]
    fn a_proof_is_the_standard_hmac() {
        let identity = Identity { rank: 3, size: 4, job: "job".into(), has_met: true };
        let claim =
            Claim::new(&Secret("key".into()), Prover::Server, [[1; 16], [2; 16]], &identity);
        assert_eq!(claim.proof()[..8], 0x5693_8a19_4ba8_a021_u64.to_be_bytes());
    }
}
