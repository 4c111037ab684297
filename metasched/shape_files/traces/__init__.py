"""What a program really ran, as other tools write it down. Each format has one small reader."""
