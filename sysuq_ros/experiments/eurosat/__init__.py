"""The experiment of Bhattacharjee and Jung (2024): prediction sets on EuroSAT under noise, with the monitor's delay."""
