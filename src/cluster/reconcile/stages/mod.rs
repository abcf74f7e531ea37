//! What each `protocol::Stage` does, whatever the operation. Each returns the one that follows.

mod act;
mod begin;
mod conclude;
mod finish;
mod plan;
mod prepare;
mod stop;
mod survey;
