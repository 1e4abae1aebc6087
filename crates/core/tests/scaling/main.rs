//! The scaling rule: case by case, and in a closed loop with simulated loads.

mod cases;
mod loads;
mod plant;
