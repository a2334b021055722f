//! A rank and the hub show each other that they know the secret, without sending it.
//!
//! A job without a secret has the empty one.

use std::io;

use hmac_sha256::HMAC;
use rustix::rand::{GetRandomFlags, getrandom};

use super::link::{Link, LinkError};
use super::wire::{Card, Message, Nonce, Proof};
use crate::Secret;

/// Part of each proof, so that one cannot be played back to its maker.
#[derive(Clone, Copy)]
enum Prover {
    Rank,
    Hub,
}

/// A connection that has said who it is, and awaits the hub's answer.
pub(super) struct Applicant {
    pub link: Link,
    pub card: Card,
    /// The hub's proof. `None` if the applicant's own was wrong.
    pub welcome: Option<Proof>,
}

/// The hub's side, up to its answer.
pub(super) async fn interview(mut link: Link, secret: &Secret) -> Result<Applicant, LinkError> {
    let challenge = random_nonce()?;
    link.send_banner().await?;
    link.send(&Message::Challenge(challenge)).await?;
    let Message::Hello { card, nonce, proof } = link.receive().await? else {
        return Err(LinkError::OutOfTurn);
    };
    let proof_by = |prover| prove(secret, prover, [challenge, nonce], &card);
    let welcome = are_equal(&proof, &proof_by(Prover::Rank)).then(|| proof_by(Prover::Hub));
    Ok(Applicant { link, card, welcome })
}

/// A rank's side, after the banner. The inner error says why it may not join.
pub(super) async fn apply(
    link: &mut Link,
    card: &Card,
    secret: &Secret,
) -> Result<Result<(), String>, LinkError> {
    let Message::Challenge(challenge) = link.receive().await? else {
        return Err(LinkError::OutOfTurn);
    };
    let nonce = random_nonce()?;
    let proof_by = |prover| prove(secret, prover, [challenge, nonce], card);
    link.send(&Message::Hello { card: card.clone(), nonce, proof: proof_by(Prover::Rank) }).await?;
    match link.receive().await? {
        Message::Welcome(proof) if are_equal(&proof, &proof_by(Prover::Hub)) => Ok(Ok(())),
        Message::Welcome(_) => Ok(Err("what listens there does not know the secret".into())),
        Message::Failed { cause, .. } => Ok(Err(cause)),
        _ => Err(LinkError::OutOfTurn),
    }
}

fn prove(secret: &Secret, prover: Prover, nonces: [Nonce; 2], card: &Card) -> Proof {
    let mut mac = HMAC::new(&secret.0);
    mac.update([prover as u8]);
    mac.update(nonces.as_flattened());
    mac.update([card.rank, card.size].map(|number| (number as u32).to_le_bytes()).as_flattened());
    mac.update(&card.job);
    mac.finalize()
}

/// Takes the same time wherever they differ.
fn are_equal(a: &Proof, b: &Proof) -> bool {
    a.iter().zip(b).fold(0, |difference, (a, b)| std::hint::black_box(difference | (a ^ b))) == 0
}

fn random_nonce() -> io::Result<Nonce> {
    let mut nonce = Nonce::default();
    // The kernel never cuts short a request of up to 256 bytes.
    getrandom(&mut nonce, GetRandomFlags::empty())?;
    Ok(nonce)
}
