--include episodes/sessions
-- The runner gives a seat up: its time has run out, or its agent failed. A reward that came just in time stays.
local seat = held(args) and load(K.outside, args.name)
if seat and not seat.rewarded then vacate(seat, 'expired') end
