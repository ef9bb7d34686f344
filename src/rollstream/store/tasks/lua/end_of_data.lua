--include log/steps
-- Sets or clears the flag that no more training tasks will come, which lets the last step be short.
-- A feeder passes `args.rewound`, and is ignored if it has yet to learn of the latest rewind.
if args.rewound and args.rewound ~= get('rewound') then return end
set('ended', args.ended and 1 or 0)
seal_ready()
