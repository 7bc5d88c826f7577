//! Makes files and their checkpoint appear together, with no rename of more than one file.
//!
//! A commit stages its files, creates the next numbered manifest, and then moves the files to their
//! partitions. The manifest is the commit: it is created whole or not at all, and only if its number
//! is free. Whoever opens the folder next moves what the latest manifest lists and is still staged,
//! and deletes the other staged files.
//!
//! A process takes the folder by creating a manifest, and that number is its *epoch*. The owner
//! before it then finds its own next number taken. Two things keep that true of an owner that was
//! frozen for long:
//!
//! - Pruning may have freed its number again. So a manifest counts only if a listing, made after it
//!   was created, shows none later. If one is later and did build on it, its writer moves the files.
//! - It may be about to tidy up. So every name starts with its writer's epoch, none is used twice,
//!   and a process deletes only those of earlier epochs, or ones that its own commit has replaced.

mod journal;
mod manifest;
mod store;

pub(super) use self::{
    journal::{Journal, Owner},
    manifest::{CheckpointStore, LatestCommit, commit_of},
    store::{Claim, Store},
};
