class AdapterSlots:
    pass
