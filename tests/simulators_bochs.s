# A 64 KiB boot ROM that runs one kernel in Bochs, for simulators.py. Memory from BASE is a copy of the disk: this
# header, the segments, and page tables. Afterwards the header and the operands' changed pages go back to the disk.

        .intel_syntax noprefix
        .set    ROM, 0xf0000
        .set    BASE, 16 << 20
        .set    KERNEL, BASE            # then its four arguments
        .set    STACK_TOP, BASE + 40
        .set    OPERANDS_END, BASE + 48
        .set    TABLES, BASE + 56
        .set    TABLES_END, BASE + 64
        .set    OUTCOME, BASE + 72      # an exception's number, or FINISHED
        .set    FAULT_ADDRESS, BASE + 80
        .set    FINISHED, 256

        .macro send port, value
        mov     dx, \port
        mov     al, \value
        out     dx, al
        .endm

        .globl  _start
        .code16
_start: cli
        lgdt    cs:[gdt_register - _start]
        mov     eax, 0x33               # protected mode, with a floating-point unit
        mov     cr0, eax
        .byte   0x66, 0xea              # a far jump with a 32-bit offset
        .long   protected
        .word   8

        .code32
protected:
        mov     ax, 24
        mov     ds, ax
        mov     es, ax
        mov     ss, ax
        # Bochs 2 loads the file into consecutive blocks of its own memory, but assigns them in order of first use.
        mov     esi, BASE
1:      mov     eax, [esi]
        add     esi, 4096
        cmp     esi, [TABLES_END]
        jb      1b
        mov     eax, [TABLES]
        mov     cr3, eax
        mov     eax, 0x40620            # PAE, SSE and its exceptions, XSAVE
        mov     cr4, eax
        mov     ecx, 0xc0000080         # EFER
        mov     eax, 0x100              # long mode
        xor     edx, edx
        wrmsr
        mov     eax, 0x80000033         # paging
        mov     cr0, eax
        jmp     16:long_mode

        .code64
long_mode:
        mov     rsp, [STACK_TOP]
        lidt    [idt_register]
        mov     eax, 0xd                # switch on every register file that this model has
        xor     ecx, ecx
        cpuid
        xor     ecx, ecx
        xsetbv
        mov     rdi, [KERNEL + 8]
        mov     rsi, [KERNEL + 16]
        mov     rdx, [KERNEL + 24]
        mov     rcx, [KERNEL + 32]
        call    [KERNEL]

        mov     rbp, [TABLES]
1:      mov     rsi, [rbp]
        mov     eax, esi
        and     eax, 0xc0
        cmp     eax, 0x40               # dirty, and not a large page
        jne     2f
        and     rsi, -4096
        cmp     rsi, [OPERANDS_END]
        jae     2f
        call    save_page
2:      add     rbp, 8
        cmp     rbp, [TABLES_END]
        jb      1b
        mov     eax, FINISHED

report: mov     [OUTCOME], rax
        mov     rax, cr2
        mov     [FAULT_ADDRESS], rax
        mov     esi, BASE
        call    save_page
        lidt    [no_idt]                # a triple fault ends the simulation
        ud2

# Writes the page at rsi to its place on the first ATA disk.
save_page:
        lea     ebx, [rsi - BASE]
        shr     ebx, 9
        send    0x1f2, 8                # sectors
        send    0x1f3, bl
        send    0x1f4, bh
        shr     ebx, 16
        send    0x1f5, bl
        send    0x1f6, 0xe0             # addressed by number
        send    0x1f7, 0x30             # write
        mov     ebx, 8
1:      call    wait_for_disk
        mov     dx, 0x1f0
        mov     ecx, 256
        rep outsw
        dec     ebx
        jnz     1b
wait_for_disk:
        mov     dx, 0x1f7
        in      al, dx
        test    al, 0x80
        jnz     wait_for_disk
        ret

        .balign 16
handlers:
        .set    number, 0
        .rept   32
        mov     eax, number
        jmp     report
        .balign 16
        .set    number, number + 1
        .endr

idt:    .set    number, 0
        .rept   32
        .word   handlers - _start + 16 * number, 16, 0x8e00, ROM >> 16, 0, 0, 0, 0
        .set    number, number + 1
        .endr
idt_register:
        .word   32 * 16 - 1
        .quad   idt
no_idt: .word   0
        .quad   0

gdt:    .quad   0, 0x00cf9b000000ffff, 0x00af9b000000ffff, 0x00cf93000000ffff  # 32-bit code, 64-bit code, data
gdt_register:
        .word   4 * 8 - 1
        .long   gdt

        .org    0xfff0                  # where the CPU starts
        .code16
        .byte   0xea                    # a far jump
        .word   0, ROM >> 4
        .org    0x10000
